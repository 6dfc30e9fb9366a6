"""What the user asked for: options, variables, windows and probe tables."""
