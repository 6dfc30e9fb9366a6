"""Reading a run directory. `rundir` has its layout and formats."""
