"""From the trace model to JSON that Perfetto shows whole."""
