"""Seeing and steering a run while it goes on."""
