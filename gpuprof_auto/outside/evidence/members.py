"""Who is who, among the runs and traces that were given."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuprof_auto.rundir.names import Rank

_UNNAMED_JOB = 1 << 30


@dataclass(frozen=True)
class Member:
    """One rank of one job. A job may span several folders, one for each node."""

    job: int
    rank: Rank
    host: str | None
    place: Path
    is_of_first_job: bool = True  # among those of its role
    is_named: bool = True  # if not, its number is only its trace's place in order
    pid: int | None = None  # where several servers of one rank share a run, as gunicorn's workers do

    @property
    def name(self) -> str:
        if not self.is_named:
            return f"rank {self.rank.number} ({self.place})"
        role, axes = self.rank.role, replace(self.rank, role=None).label
        words = [role, f"rank {self.rank.number}"]
        if axes != f"TP-{self.rank.number}":
            words.append(f"({axes})")
        if self.pid is not None:
            words.append(f"(pid {self.pid})")
        elif not self.is_of_first_job:
            words.append(f"of {self.place}")
        return " ".join(filter(None, words))

    @property
    def order(self) -> tuple[int, int]:
        return self.job, self.rank.number

    @property
    def replica(self) -> tuple[int, int]:
        """The same for ranks that run the same batches."""
        return self.job, (self.rank.dp or 0) if self.is_named else self.rank.number


def absent_ranks(members: Iterable[Member]) -> list[int]:
    present, expected = set(), set()
    for member in members:
        present.add(member.order)
        expected.add((member.job, max(member.rank.world_size, member.rank.number)))
    every = {(job, number) for job, size in expected for number in range(size)}
    return sorted({number for _, number in every - present})


class Leaders:
    """The first rank seen of each replica stands for it, since the others run the same batches."""

    def __init__(self) -> None:
        self._of_replica: dict[tuple[int, int], Member] = {}

    def includes(self, member: Member) -> bool:
        return self._of_replica.setdefault(member.replica, member) == member


@dataclass
class _Job:
    world_size: int
    role: str | None
    labels: set[str] = field(default_factory=set)
    numbers: set[int] = field(default_factory=set)


class Roster:
    """Folders with different ranks are nodes of one job. One that repeats a rank is another job.

    So is each role, even within one folder.
    """

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._job_of: dict[tuple[Path, str | None], int] = {}
        self._members: dict[tuple[Path, str], Member] = {}
        self._unnamed: dict[Hashable, Member] = {}

    @property
    def members(self) -> list[Member]:
        return sorted([*self._members.values(), *self._unnamed.values()], key=lambda member: member.order)

    def member(self, place: Path, rank: Rank, host: str | None, pid: int | None = None) -> Member:
        if (place, rank.label) not in self._members:
            job = self._jobs[index := self._find_job(place, rank)]
            while rank.number in job.numbers:  # in SGLang's own traces, each replica counts from 0
                rank = replace(rank, number=rank.number + rank.world_size)
            job.labels.add(rank.label)
            job.numbers.add(rank.number)
            is_first = all(earlier.role != rank.role for earlier in self._jobs[:index])
            self._members[place, rank.label] = Member(index, rank, host, place, is_first, pid=pid)
        return self._members[place, rank.label]

    def unnamed(self, process: Hashable, file: Path, host: str | None) -> Member:
        """Traces that do not tell their rank may be of one job, so they are compared as if they were."""
        number = len(self._unnamed)
        member = Member(_UNNAMED_JOB, Rank(number, tp=number), host, file, is_named=False)
        return self._unnamed.setdefault(process, member)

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
