"""Checking the set-up, without importing an engine or loading a model."""
