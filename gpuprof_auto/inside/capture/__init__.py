"""Recording the steps that the windows ask for."""
