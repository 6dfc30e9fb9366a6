"""gpuprof report: where the time went, and what to look at next."""
