"""How often `gpuprof ranks` names the right rank and cause from traces of the GPU double.

To tune on, give a first seed other than the reported one.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.scores import Score, print_scores
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.ranks.compare import judge_ranks
from tests.support.traced_jobs import ENDS_OF_REPLAYS, REPLAYS, Job

REPORTED_SEED = 1_000_000
CASES = 1000


class Outcome(NamedTuple):
    job: Job
    verdict: str
    named: list[tuple[int, str | None]]
    warns: bool

    @property
    def has_whole_steps(self) -> bool:
        return self.job.loss not in (REPLAYS, ENDS_OF_REPLAYS)

    @property
    def accuses_wrongly(self) -> bool:
        return any(one not in self.job.truth for one in self.named)

    @property
    def drains_a_sound_gpu(self) -> bool:
        return any(one[1] == "device" and one not in self.job.truth for one in self.named)

    @property
    def clears_wrongly(self) -> bool:
        return bool(self.job.truth) and self.verdict == "healthy"


def hear(job: Job) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        verdict = judge_ranks(sources := Sources([job.write(Path(name))]))
    named = [(rank.rank, rank.cause) for rank in verdict.ranks if rank.slow]
    outcome = Outcome(job, verdict.verdict, named, bool(sources.problems))
    if outcome.accuses_wrongly or outcome.clears_wrongly or (outcome.has_whole_steps and named != job.truth):
        print(f"{job}: {' '.join(verdict.sentences)}", file=sys.stderr)
    return outcome


def scores(outcomes: list[Outcome]) -> Iterator[Score]:
    whole = [o for o in outcomes if o.has_whole_steps]
    slowed, healthy = [o for o in whole if o.job.truth], [o for o in whole if not o.job.truth]
    yield Score("The right rank and cause", [o.named == o.job.truth for o in slowed], at_least=0.98)
    yield Score("No advice to drain a sound GPU", [not o.drains_a_sound_gpu for o in outcomes], at_least=1)
    yield Score("False alarms", [bool(o.named) for o in healthy], at_most=0.01)
    yield Score("Healthy, and called so", [o.verdict == "healthy" for o in healthy])
    yield Score(
        "Every replay lost kernels: no wrong verdict",
        [not (o.accuses_wrongly or o.clears_wrongly) for o in outcomes if not o.has_whole_steps],
    )
    yield Score("Lost kernels are reported", [o.warns for o in outcomes if o.job.loss])
    yield Score("Whole traces draw no warning", [not o.warns for o in outcomes if not o.job.loss], at_least=1)


if __name__ == "__main__":
    first = int(sys.argv[1]) if sys.argv[1:] else REPORTED_SEED
    sys.exit(not print_scores(list(scores([hear(Job.drawn(first + case)) for case in range(CASES)]))))
