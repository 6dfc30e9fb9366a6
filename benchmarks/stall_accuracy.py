"""How many injected stalls the report finds in a real process, and how many get the right cause.

The argument, to tune on, is a first seed other than the reported one.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.scores import Score, print_scores
from tests.support.programs import Project

PROGRAM = Path(__file__).with_name("programs") / "stalling.py"
REPORTED_SEED, RUNS = 1_000_000, 4
MACHINE_STALL = 1.5  # times the planned time, by the program's own clock


class Step(NamedTuple):
    injected: str | None
    slowness: float
    reported: str | None


def run_once(project: Project, seed: int) -> list[Step]:
    run = project.profile("--step-function __main__:step", "python", PROGRAM, seed)
    reported = {stall["step"]: stall["cause"] for stall in run.json("report")["stalls"]}
    steps = [
        Step(plan["cause"], plan["slowness"], reported.pop(int(number), None))
        for number, plan in json.loads(run.stdout).items()
    ]
    return steps + [Step(None, 1, cause) for cause in reported.values()]  # on a prefill step, so all false


def scores(steps: list[Step]) -> list[Score]:
    stalls = [step for step in steps if step.injected and step.slowness >= 2]
    calm = [step for step in steps if not step.injected and step.slowness < MACHINE_STALL]
    of_machine = [step for step in steps if not step.injected and step.slowness >= MACHINE_STALL]
    found = [step for step in stalls if step.reported]
    errors = len(stalls) - len(found) + sum(bool(step.reported) for step in calm)
    for step in (step for step in stalls + calm if step.reported != step.injected):
        print(step, file=sys.stderr)
    return [
        Score("Stalls found", [bool(step.reported) for step in stalls]),
        Score("Calm steps called stalls", [bool(step.reported) for step in calm]),
        Score("F1", [True] * 2 * len(found) + [False] * errors, at_least=0.99),
        Score("The right cause", [step.reported == step.injected for step in stalls], at_least=0.95),
        *[Score("The machine's own stalls, reported", [bool(s.reported) for s in of_machine])]
        * bool(of_machine),
    ]


if __name__ == "__main__":
    first = int(sys.argv[1]) if sys.argv[1:] else REPORTED_SEED
    with tempfile.TemporaryDirectory() as name:
        project = Project(Path(name))
        steps = [step for seed in range(first, first + RUNS) for step in run_once(project, seed)]
    sys.exit(not print_scores(scores(steps)))
