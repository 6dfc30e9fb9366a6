"""Measuring one rank.

A process of its own leaves the program's memory, random state and torch-memory-saver regions as they were,
and can be killed if the device hangs.
"""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from gpuprof_auto.rundir.records import PreflightMeasured

TIMEOUT_S = 120.0


def measure_rank(rank: int, world_size: int, device_index: int, timeout_s: float) -> PreflightMeasured:
    preloads = re.split(r"[: ]", os.environ.get("LD_PRELOAD", ""))
    environ = os.environ | {
        "GPUPROF_DISABLE": "1",
        "LD_PRELOAD": ":".join(
            name for name in preloads if not re.search("torch_memory_saver|rpd_tracer", name)
        ),
    }
    command = [sys.executable, "-m", "gpuprof_auto.preflight.bench", str(device_index)]
    pipes: dict[str, Any] = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
    }
    bench = subprocess.Popen(command, env=environ, text=True, errors="replace", **pipes)
    try:
        output, errors = bench.communicate(timeout=timeout_s)
        failure = _last_line(errors) or f"it exited with {bench.returncode}"
        answers = [line for line in output.splitlines() if line.startswith('{"')]  # a library may print too
        found = json.loads(answers[-1]) if answers and not bench.returncode else {"error": failure}
    except subprocess.TimeoutExpired:
        found = {"error": f"it did not finish in {timeout_s:g} s"}
    finally:
        bench.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot die
            bench.wait(1)
    return PreflightMeasured(rank, world_size, socket.gethostname(), **found)


def own_device_index(torch: Any) -> int:
    """The GPU that this process has chosen, the one that torchrun means for it, or the one with its tensors.

    A current device of 0 is no choice: it is 0 until `set_device`, and stays so under a model on `cuda:1`.
    """
    has_started = torch.cuda.is_initialized()
    if has_started and (current := torch.cuda.current_device()):
        return int(current)
    if (local_rank := os.environ.get("LOCAL_RANK", "")).isdecimal():
        return int(local_rank)
    return max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved) if has_started else 0


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
