"""The always-on step log."""
