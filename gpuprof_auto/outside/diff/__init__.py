"""gpuprof diff: what changed between two runs, at matched load."""
