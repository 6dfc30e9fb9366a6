"""What goes on beside the stepping thread: following the control file, and watching for overruns."""
