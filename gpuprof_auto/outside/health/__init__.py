"""The clocks, heat, power and memory errors of the GPUs that the ranks use."""
