"""A probe's hook that times both profilers' starts and stops alike, in the worker that they pause."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def timed(owner: object, *args: object, **kwargs: object) -> Iterator[None]:
    was_recording, began = torch.autograd._profiler_enabled(), time.perf_counter()
    yield
    pause_ms = (time.perf_counter() - began) * 1000
    if torch.autograd._profiler_enabled() == was_recording:  # SGLang asks again and again
        return
    side = "gpuprof" if type(owner).__module__.startswith("gpuprof") else "engine"
    with Path(os.environ["PAUSE_LOGS"], side).open("a") as log:
        log.write(f"{pause_ms}\n")
