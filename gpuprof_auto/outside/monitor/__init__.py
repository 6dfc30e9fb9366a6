"""The work beside a running program, which the launcher or `gpuprof watch` does."""
