"""Named intervals, emitted to torch's profiler and to NVTX."""
