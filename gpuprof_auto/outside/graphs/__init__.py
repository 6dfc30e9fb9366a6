"""Names for the kernels inside a graph replay, from a trace of the graph's capture."""
