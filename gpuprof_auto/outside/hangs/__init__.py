"""Which rank a hang is waiting for."""
