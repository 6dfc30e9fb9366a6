"""A serving loop under a seeded load. The arguments are the seed and the share that `sample` adds to a step.

Its forward takes a jittered time by the clock, as a GPU's does, however busy the machine is.
"""

import random
import sys
import time

seed, regression = int(sys.argv[1]), float(sys.argv[2])


def describe(batch_size: int) -> dict[str, object]:
    return {"stage": "decode", "batch_size": batch_size, "tokens": batch_size}


def schedule() -> int:
    return sorted(random.randint(1, 32) for _ in range(300))[random.randrange(300)]


def forward(seconds: float) -> None:
    time.sleep(seconds * random.lognormvariate(0, 0.03))


def sample(seconds: float) -> None:
    end = time.perf_counter() + 0.0005 + regression * (seconds + 0.001)
    while time.perf_counter() < end:
        pass


def step(batch_size: int) -> None:
    forward(seconds := 0.008 + 0.0002 * batch_size)
    sample(seconds)


random.seed(seed)
for _ in range(400):
    step(schedule())
