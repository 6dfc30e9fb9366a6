"""Telling where each step begins and ends, and what it holds."""
