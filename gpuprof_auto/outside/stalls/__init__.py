"""Which steps took too long, and why."""
