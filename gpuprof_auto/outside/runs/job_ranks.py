"""The ranks, and their jobs, among the runs and traces that were given."""

from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from gpuprof_auto.rundir.names import Rank

_UNNAMED_JOB = 1 << 30


@dataclass(frozen=True, kw_only=True)
class JobRank(Rank):
    """One rank of one job. A job may span several folders, one for each node."""

    job: int
    host: str | None
    place: Path
    is_of_first_job: bool = True  # among those of its role
    is_named: bool = True  # if not, its number is only its trace's place in order
    pid: int | None = None  # where several servers of one rank share a run, as gunicorn's workers do

    @property
    def name(self) -> str:
        if not self.is_named:
            return f"rank {self.number} ({self.place})"
        role, axes = self.role, replace(self, role=None).label
        words = [role, f"rank {self.number}"]
        if axes != f"TP-{self.number}":
            words.append(f"({axes})")
        if self.pid is not None:
            words.append(f"(pid {self.pid})")
        elif not self.is_of_first_job:
            words.append(f"of {self.place}")
        return " ".join(filter(None, words))

    @property
    def order(self) -> tuple[int, int]:
        return self.job, self.number

    @property
    def replica(self) -> tuple[int, int]:
        """The same for ranks that run the same batches."""
        return self.job, (self.dp or 0) if self.is_named else self.number


def absent_ranks(ranks: Iterable[JobRank]) -> list[int]:
    present, expected = set(), set()
    for rank in ranks:
        present.add(rank.order)
        expected.add((rank.job, max(rank.world_size, rank.number)))
    every = {(job, number) for job, size in expected for number in range(size)}
    return sorted({number for _, number in every - present})


class FirstRanks:
    """The first rank seen of each replica stands for it, since the others run the same batches."""

    def __init__(self) -> None:
        self._of_replica: dict[tuple[int, int], JobRank] = {}

    def includes(self, rank: JobRank) -> bool:
        return self._of_replica.setdefault(rank.replica, rank) == rank


@dataclass
class _Job:
    world_size: int
    role: str | None
    labels: set[str] = field(default_factory=set)
    numbers: set[int] = field(default_factory=set)


class JobRanks:
    """Folders with different ranks are nodes of one job. One that repeats a rank is another job.

    So is each role, even within one folder.
    """

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._job_of: dict[tuple[Path, str | None], int] = {}
        self._ranks: dict[tuple[Path, str], JobRank] = {}
        self._unnamed: dict[Hashable, JobRank] = {}

    @property
    def ranks(self) -> list[JobRank]:
        return sorted([*self._ranks.values(), *self._unnamed.values()], key=lambda rank: rank.order)

    def add(self, place: Path, rank: Rank, host: str | None, pid: int | None = None) -> JobRank:
        if (place, rank.label) not in self._ranks:
            job = self._jobs[index := self._find_job(place, rank)]
            while rank.number in job.numbers:  # in SGLang's own traces, each replica counts from 0
                rank = replace(rank, number=rank.number + rank.world_size)
            job.labels.add(rank.label)
            job.numbers.add(rank.number)
            is_first = all(earlier.role != rank.role for earlier in self._jobs[:index])
            self._ranks[place, rank.label] = JobRank(
                **asdict(rank), job=index, host=host, place=place, is_of_first_job=is_first, pid=pid
            )
        return self._ranks[place, rank.label]

    def add_unnamed(self, process: Hashable, file: Path, host: str | None) -> JobRank:
        """Traces that do not tell their rank may be of one job, so they are compared as if they were."""
        number = len(self._unnamed)
        rank = JobRank(number, tp=number, job=_UNNAMED_JOB, host=host, place=file, is_named=False)
        return self._unnamed.setdefault(process, rank)

    def _find_job(self, place: Path, rank: Rank) -> int:
        if (place, rank.role) not in self._job_of:
            has_room = [
                (job.world_size, job.role) == (rank.world_size, rank.role) and rank.label not in job.labels
                for job in self._jobs
            ]
            self._job_of[place, rank.role] = [*has_room, True].index(True)
            if not any(has_room):
                self._jobs.append(_Job(rank.world_size, rank.role))
        return self._job_of[place, rank.role]
