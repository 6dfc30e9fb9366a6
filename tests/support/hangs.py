"""Running `hanging_groups`, and what the right verdict on each of its replicas is."""

import json
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import accumulate

from tests.support.gpu_double import ROOT

MODULE = "tests.support.hanging_groups"
PROBES = f"""
    [[probe]]
    at = "{MODULE}:rank_is_known"
    span = false
    rank = "{MODULE}:rank_of"

    [[probe]]
    at = "{MODULE}:step"
    describe = "{MODULE}:describe"

    [[probe]]
    at = "{MODULE}:load_weights"
    phase = true

    [[probe]]
    at = "{MODULE}:give_memory_up"
    role = "sleep"
"""


@dataclass
class Case:
    trouble: str  # a hang's reason, or long work
    ranks: int = 2
    culprit: int = 1
    place: str = "early"  # or late in the step, or between two
    loop: str = "gloo"  # or one of the double's
    call: str = "plain"  # or async, or functional


@contextmanager
def hanging(project, cases):
    """Yields the live run."""
    of_the_double = (ROOT / "tests/support/gpu_double/probes.toml").read_text()
    project.write("probes.toml", of_the_double, PROBES)
    command = "python", "-m", MODULE, json.dumps(list(map(asdict, cases)))
    with project.serving("--probes probes.toml --step-log-size 1MB", *command, PYTHONPATH=str(ROOT)) as run:
        yield run


def culprits_of(cases):
    """The ranks that each replica's hang waits for."""
    firsts = accumulate((case.ranks for case in cases), initial=0)
    return [
        [] if case.trouble == "all_stuck" else [first + case.culprit]
        for first, case in zip(firsts, cases, strict=False)
    ]


def by_replica(hangs):
    return {int(hang["group"].split()[-1]): hang for hang in hangs}
