"""A real NVTX tool for a program to be run under."""

import subprocess
from pathlib import Path
from typing import NamedTuple

COLORS = {"blue": "0000ff", "purple": "800080", "green": "008000", "red": "ff0000", "cyan": "00ffff"}


class Range(NamedTuple):
    pid: int
    color: str
    name: str
    parent: str | None


class NvtxListener:
    def __init__(self, folder):
        library, self.log = folder / "nvtx_listener.so", folder / "nvtx.log"
        source = Path(__file__).with_name("nvtx_listener.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-O2", "-o", library, source], check=True)
        self.variables = {"NVTX_INJECTION64_PATH": str(library), "NVTX_LISTENER_LOG": str(self.log)}

    def ranges(self):
        """The ranges that were closed, in the order of their closing."""
        closed, stacks = [], {}
        for line in self.log.read_text().splitlines() if self.log.exists() else ():
            pid, verb, *details = line.split(" ", 3)
            stack = stacks.setdefault(pid, [])
            if verb == "push":
                stack.append(Range(int(pid), *details, stack[-1].name if stack else None))
            else:
                closed.append(stack.pop())
        return closed
