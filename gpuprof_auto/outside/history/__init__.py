"""Summaries of each minute and hour, which outlast the step logs."""
