"""Which rank is slow, and why. docs/slow-ranks.md gives the method."""
