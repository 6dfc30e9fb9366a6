"""What a whole command costs."""

import subprocess
import sys
from typing import NamedTuple

# A small parent of its own, because a child starts with its parent's peak memory.
_METER = """
import resource, subprocess, sys
assert subprocess.call(sys.argv[2:], stdout=subprocess.DEVNULL) == int(sys.argv[1])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
"""


class Cost(NamedTuple):
    cpu_s: float
    peak_mb: float


def median_cost_of(*command: object, runs: int = 5) -> Cost:
    return sorted(cost_of(*command) for _ in range(runs))[runs // 2]


def cost_of(*command: object, status: int = 0) -> Cost:
    """Start-up and imports included."""
    output = subprocess.check_output([sys.executable, "-c", _METER, *map(str, (status, *command))], text=True)
    return Cost(*map(float, output.split()))
