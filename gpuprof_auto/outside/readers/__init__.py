"""One reader per file format, each into the trace model."""
