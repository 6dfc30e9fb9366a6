"""A hang as it is told, and as the launcher keeps it."""

from contextlib import suppress
from datetime import date, datetime

import msgspec

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import lines_of, open_private
from gpuprof_auto.outside.period import Period
from gpuprof_auto.outside.runs.decoding import UNDECODABLE
from gpuprof_auto.outside.words import in_time, moment
from gpuprof_auto.rundir.layout import RunDirectory

STOPPED, DEAD, GIL, BLOCKED, GPU, MISMATCH = "stopped", "dead", "gil", "blocked", "gpu", "collective_mismatch"
NOT_RESPONDING, UNSEEN, ALL_STUCK = VAGUE_REASONS = "not_responding", "unseen", "all_stuck"


class Hang(msgspec.Struct, frozen=True):
    waiting_for: list[int]
    since_s: float  # how long it has lasted
    reason: str
    where: str
    stack: str | None
    waiting: list[int]
    group: str  # of ranks that step together
    started: datetime
    ended: datetime | None
    ended_the_run: bool
    sentence: str
    next_step: str

    def describe(self) -> str:
        started, length = self.started.astimezone(), in_time(self.since_s * 1e9)
        began = f"{started:%T}" if started.date() == date.today() else f"{started:%F %T}"
        if self.ended is None:
            return f"Hang since {began}, for {length} so far: {self.sentence}"
        return (
            f"Hang at {began}, for {length}{' until the run ended' if self.ended_the_run else ''}:"
            f" {self.sentence}"
        )

    def lines(self, most_frames: int = 12) -> list[str]:
        frames = (self.stack or "").splitlines()[:most_frames]
        return [self.describe(), *(f"    {frame}" for frame in frames), f"Next: {self.next_step}"]

    def overlaps(self, period: Period) -> bool:
        start_ns = self.started.timestamp() * 1e9
        return start_ns < period.until_ns and (
            self.ended is None or start_ns + self.since_s * 1e9 > period.since_ns
        )

    def until(self, unix_ns: int, ended_the_run: bool) -> "Hang":
        ended = max(moment(unix_ns), self.started)
        since_s = round((ended - self.started).total_seconds(), 3)
        return msgspec.structs.replace(self, ended=ended, since_s=since_s, ended_the_run=ended_the_run)


def save_hang(run: RunDirectory, hang: Hang) -> None:
    with suppress(OSError), open_private(run.hangs) as file:
        file.write(b"\n" + msgspec.json.encode(hang) + b"\n")


def read_hangs(run: RunDirectory) -> list[Hang]:
    """A hang is written when it is found, and again when it is over."""
    found = {}
    with suppress(InputError):
        for line in lines_of(run.hangs):
            with suppress(*UNDECODABLE, OverflowError):
                hang = msgspec.json.decode(line, type=Hang)
                if all(
                    time is None or (time.tzinfo and time.astimezone()) for time in (hang.started, hang.ended)
                ):
                    found[hang.group, hang.started] = hang
    return list(found.values())
