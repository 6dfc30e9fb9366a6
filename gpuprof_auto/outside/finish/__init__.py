"""Turning what the workers left behind into traces, run.json and a summary."""
