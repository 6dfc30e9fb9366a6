"""Reading step logs."""
