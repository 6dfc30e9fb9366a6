"""The rank benchmark. Both halves run it, always in a process of its own."""
