"""Prints the kilobytes that it gains in 8,000,000 steps, once the step log's rings have come round."""

import psutil


def work() -> None:
    pass


def step() -> None:
    work()


def resident_kb_after(steps: int) -> float:
    for _ in range(steps):
        step()
    return psutil.Process().memory_info().rss / 1000


earlier_kb = resident_kb_after(2_000_000)
print(resident_kb_after(8_000_000) - earlier_kb)
