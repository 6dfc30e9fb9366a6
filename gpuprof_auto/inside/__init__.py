"""The half that runs in the profiled process, where it must do no harm."""
