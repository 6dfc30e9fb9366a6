"""How often the launcher names the rank that a hang waits for, and how soon.

On real gloo ranks, on the GPU double with a real clock, and on real SGLang with two ranks.
"""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.scores import Score, print_scores
from gpuprof_auto.outside.hangs.record import Hang, read_hangs
from gpuprof_auto.rundir.layout import RunDirectory
from tests.engines.hang_trials import REASONS, sglang_in_trouble
from tests.support.gpu_double.server import LOOPS
from tests.support.hangs import Case, culprits_of, hanging
from tests.support.models import save_tiny_llama
from tests.support.programs import Project

WITHIN_S, AT_ONCE, EACH = 15, 5, 50
SEED = int(sys.argv[1]) if sys.argv[1:] else 14_000
ON_HOSTS = ["stopped", "dead", "gil", "blocked"]


def draw(choose: random.Random, on_gloo: bool) -> Case:
    ranks, trouble = (
        choose.choice([2, 2, 3, 4]),
        choose.choice([*ON_HOSTS, "collective_mismatch" if on_gloo else "gpu"]),
    )
    place = choose.choice(["early", "late", "between"])
    return Case(trouble, ranks, choose.randrange(ranks), place, "gloo" if on_gloo else choose.choice(LOOPS))


def outcomes_of(cases: list[Case], project: Project) -> Iterator[tuple[Case, bool, bool]]:
    """For each: whether the verdict was right and in time, and whether it named a wrong rank."""
    found: dict[int, tuple[Hang, float]] = {}
    with hanging(project, cases) as run:
        began = [project.path / f"began-{replica}" for replica in range(len(cases))]
        while len(found) < len(cases) and not all(
            f.exists() and time.time() - f.stat().st_mtime > 20 for f in began
        ):
            for hang in read_hangs(RunDirectory(run.directory)):
                found.setdefault(int(hang.group.split()[-1]), (hang, time.time()))
            time.sleep(0.1)
    for replica, (case, culprits) in enumerate(zip(cases, culprits_of(cases), strict=True)):
        hang, found_s = found.get(replica, (None, 0))
        took_s = found_s - float(began[replica].read_text())
        is_right = (
            hang is not None
            and (hang.waiting_for, hang.reason) == (culprits, case.trouble)
            and took_s <= WITHIN_S
        )
        if not is_right:
            print(case, hang and (hang.waiting_for, hang.reason, round(took_s, 1)), file=sys.stderr)
        yield case, is_right, hang is not None and not set(hang.waiting_for) <= set(culprits)


def on_sglang(folder: Path) -> list[bool]:
    outcomes = []
    with sglang_in_trouble(save_tiny_llama(folder / "model"), folder) as hang:
        for reason in REASONS:
            for rank in (0, 1):
                verdict, took_s = hang(reason, rank)
                outcomes.append(
                    (verdict.waiting_for, verdict.reason) == ([rank], reason) and took_s <= WITHIN_S
                )
    return outcomes


if __name__ == "__main__":
    choose, results = random.Random(SEED), []
    for on_gloo in (True, False):
        for _ in range(EACH // AT_ONCE):
            with tempfile.TemporaryDirectory() as name:
                results += outcomes_of([draw(choose, on_gloo) for _ in range(AT_ONCE)], Project(Path(name)))
    with tempfile.TemporaryDirectory() as name:
        of_sglang = on_sglang(Path(name))
    doubles = [(case, is_right) for case, is_right, _ in results if case.loop != "gloo"]
    scores = [
        Score(
            "The right rank and reason, in time",
            [is_right for _, is_right, _ in results] + of_sglang,
            at_least=0.95,
        ),
        Score("On gloo", [is_right for case, is_right, _ in results if case.loop == "gloo"]),
        Score("On SGLang", of_sglang),
        Score("On the double: a host", [is_right for case, is_right in doubles if case.trouble != "gpu"]),
        Score("On the double: a GPU", [is_right for case, is_right in doubles if case.trouble == "gpu"]),
        Score("A wrong rank is named", [is_wrong for _, _, is_wrong in results], at_most=0),
    ]
    sys.exit(not print_scores(scores))
