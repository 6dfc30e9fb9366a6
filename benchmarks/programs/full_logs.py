"""Eight ranks fill their step logs at once, and then step in time, 100 times a second, until SIGTERM."""

import os
import subprocess
import sys
import time

RANKS, FULL_STEPS, STEP_S = 8, 400_000, 0.01


def schedule() -> None: ...
def forward() -> None: ...
def sample() -> None: ...


def step(wait_s: float) -> None:
    forward()
    if wait_s:
        time.sleep(wait_s)
    sample()


if "RANK" in os.environ:
    parent = os.getppid()
    for _ in range(FULL_STEPS):
        schedule()
        step(0)
    print("full", flush=True)
    while os.getppid() == parent:
        schedule()
        step(STEP_S - time.monotonic() % STEP_S)
else:
    for rank in range(RANKS):
        subprocess.Popen(
            [sys.executable, __file__], env=os.environ | {"RANK": str(rank), "WORLD_SIZE": str(RANKS)}
        )
    time.sleep(3600)
