"""The one model of a trace, and operations on it."""
