"""gpuprof requests: where each request spent its time."""
