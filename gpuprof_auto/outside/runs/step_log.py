"""A step log as columns, in the order of time. It may be read while it is being written."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import appear_by_rename
from gpuprof_auto.outside.period import LAST_UNIX_NS, WHOLE_RUN, Period
from gpuprof_auto.outside.runs.rings import LATEST_NS, Ring
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.rundir.step_log import NAMES, PAGE, RINGS, Fields, Header, Region, lay_out
from gpuprof_auto.settings.windows import STAGES

_MARGIN_PAGES = 16  # a thousand steps
_REQUESTS_BACK_S = 300


@dataclass(frozen=True)
class StepLog:
    """Record arrays, with the fields that `rundir.step_log` names. An `end_ns` of 0 means still open."""

    header: Header
    names: list[str]
    roles: dict[str, str]  # by name
    records: dict[str, Column]  # by kind; of a kind that we do not know, its bytes
    skipped: frozenset[str] = frozenset()  # the kinds whose earliest records were not read

    @property
    def steps(self) -> Column:
        return self.records["steps"]

    @property
    def spans(self) -> Column:
        return self.records["spans"]

    @property
    def idle_spans(self) -> Column:
        return self.records["idle_spans"]

    @property
    def pauses(self) -> Column:
        return self.records["pauses"]

    @property
    def stacks(self) -> Column:
        return self.records["stacks"]

    @property
    def request_events(self) -> Column:
        return self.records["request_events"]

    @property
    def loads(self) -> Column:
        return self.records["loads"]

    @property
    def last_ns(self) -> int:
        """Of any record."""
        known = (self.records[kind] for kind in RINGS if kind in self.records)
        times_ns = (
            own[field]
            for own in known
            for field in ("start_ns", "end_ns")
            if field in (own.dtype.names or ())
        )
        return max((int(column.max(initial=0)) for column in times_ns), default=0)

    def of_steps(self, kind: str, steps: Column) -> Column:
        """The record of that kind for each step, or zeros."""
        records = self.records.get(kind, np.zeros(0, record_type(RINGS[kind][0])))
        records = np.r_[records, np.zeros(1, records.dtype)]
        rows = np.searchsorted(records["start_ns"][:-1], steps["start_ns"])
        return np.asarray(records[np.where(records["start_ns"][rows] == steps["start_ns"], rows, -1)])

    def name(self, code: int) -> str:
        return self.names[code] if 0 <= code < len(self.names) else "(unnamed)"

    @property
    def overwritten(self) -> list[str]:
        """The kinds of record whose oldest are lost. Not an idle engine's, or what goes with the steps."""
        lacks_steps = len(self.steps) and self.steps["number"].min() > 1  # all that format 1 can tell
        lacks_steps = lacks_steps and "steps" not in self.skipped
        kinds = [kind for kind in RINGS if self.has_lost(kind) or (kind == "steps" and lacks_steps)]
        was_idle = not len(self.steps) or bool(self.steps["follows_idle"].any())
        return [
            kind
            for kind in kinds
            if kind not in ("device_steps", "results", "request_ids", "loads")
            if not (was_idle and kind == "idle_spans")
        ]

    def has_lost(self, kind: str) -> bool:
        """Records that were asked for."""
        return self.has_wrapped(kind) and kind not in self.skipped

    def has_wrapped(self, kind: str) -> bool:
        return any(region.has_wrapped for region in self.header.regions if region.kind == kind)


def record_type(fields: Fields) -> np.dtype:
    return np.dtype(
        [(name, f"S{code[:-1]}" if code[-1:] == "s" else f"<{code}") for name, code in fields.items()]
    )


def read_step_log(path: Path, period: Period = WHOLE_RUN, margin_pages: int = _MARGIN_PAGES) -> StepLog:
    """Torn records are skipped, as is whatever a file that was cut short lacks.

    A period comes with some records on each side, to judge it by.
    """

    def pages_of(kind: str, ring: Ring, header: Header) -> range:
        if period == WHOLE_RUN:
            return range(ring.pages)
        pages = ring.pages_of(*period.on_clock(header.unix_minus_monotonic_ns))
        return range(ring.pages)[max(pages.start - margin_pages, 0) : pages.stop + 1]

    return _read(path, pages_of)


def read_end_of_log(path: Path, seconds: float) -> StepLog:
    """Of each kind, at least so long before its latest record."""

    def pages_of(kind: str, ring: Ring, header: Header) -> range:
        back_s = max(seconds, _REQUESTS_BACK_S) if kind == "request_events" else seconds
        first = ring.pages_of(ring.latest_ns - round(back_s * 1e9), LATEST_NS).start
        return range(max(min(first, ring.pages - _MARGIN_PAGES), 0), ring.pages)

    return _read(path, pages_of)


def start_of_latest(path: Path, counts: Mapping[str, int], until_ns: int) -> int:
    """The Unix time from which it has no more than about so many records, by kind. 0 if that is all."""
    with _opened(path) as (_, header, rings):
        zero_ns = header.unix_minus_monotonic_ns
        times_ns = [rings[kind].time_before(count, until_ns - zero_ns) for kind, count in counts.items()]
        return zero_ns + max(times_ns) if any(times_ns) else 0


class Extent(NamedTuple):
    """In Unix time."""

    first_ns: int
    whole_since_ns: int  # 0 unless earlier steps are overwritten
    last_ns: int


def extent_of(path: Path) -> Extent:
    oldest, latest = read_step_log(path, Period(0, 0)), read_step_log(path, Period(LAST_UNIX_NS), 2)
    zero_ns = oldest.header.unix_minus_monotonic_ns
    first_ns = zero_ns + min(int(oldest.records[k]["start_ns"].min(initial=latest.last_ns)) for k in RINGS)
    lacks_steps = "steps" in oldest.overwritten and len(oldest.steps)
    return Extent(
        first_ns, zero_ns + int(oldest.steps["start_ns"][0]) if lacks_steps else 0, zero_ns + latest.last_ns
    )


def next_time(path: Path, after_ns: int) -> int:
    """The Unix time of the first step or request event that had not ended by then."""
    log = read_step_log(path, Period(after_ns, after_ns), 1)
    zero_ns, steps = log.header.unix_minus_monotonic_ns, log.steps
    starts_ns = np.r_[steps["start_ns"], log.request_events["start_ns"]] + zero_ns
    is_later = np.r_[steps["end_ns"], log.request_events["start_ns"]] + zero_ns >= after_ns
    return max(int(starts_ns[is_later].min(initial=LAST_UNIX_NS)), after_ns)


def read_header(path: Path) -> Header:
    with _opened(path) as (_, header, _):
        return header


def _read(path: Path, pages_of: Callable[[str, Ring, Header], range]) -> StepLog:
    with _opened(path) as (file, header, rings):
        pages = {kind: pages_of(kind, ring, header) for kind, ring in rings.items()}
        known = {kind: _in_order(ring.read(pages[kind])) for kind, ring in rings.items()}
        skipped = {kind for kind, ring in rings.items() if ring.has_records_before(pages[kind].start)}
        others, size = {}, os.fstat(file.fileno()).st_size
        for region in (region for region in header.regions if region.kind not in RINGS):
            file.seek(min(region.offset, size))
            others[region.kind] = file.read(min(region.used, region.size, size))
    names = others.pop(NAMES, b"")
    unknown = {kind: np.frombuffer(content, np.uint8) for kind, content in others.items()}
    lines = [line.partition("\t") for line in names.rstrip(b"\0").decode(errors="replace").split("\n")[:-1]]
    roles = {name: role for name, _, role in lines if role}
    return StepLog(header, [name for name, _, _ in lines], roles, known | unknown, frozenset(skipped))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, Header, dict[str, Ring]]]:
    try:
        with path.open("rb") as file:
            header = Header.unpack(file.read(PAGE))
            if abs(header.unix_minus_monotonic_ns) >= 2 * LATEST_NS:
                raise ValueError("its header is damaged")
            regions = {kind: Region(kind, 0, 0, 0, False, fields) for kind, (fields, _) in RINGS.items()}
            regions |= {region.kind: region for region in header.regions if region.kind in RINGS}
            yield (
                file,
                header,
                {kind: Ring(file, r, _type_of(r), bool(header.is_trimmed)) for kind, r in regions.items()},
            )
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _type_of(region: Region) -> np.dtype:
    """A later release may add fields, which are kept."""
    if RINGS[region.kind][0].items() <= region.fields.items():
        with suppress(TypeError, SyntaxError):
            return record_type(region.fields)
    raise ValueError("its header is damaged")


def _in_order(found: Column) -> Column:
    fields = found.dtype.names or ()
    start_ns = found["start_ns"]
    is_whole = (start_ns > 0) & (start_ns < LATEST_NS)
    if "end_ns" in fields:
        is_whole &= (found["end_ns"] == 0) | ((found["end_ns"] >= start_ns) & (found["end_ns"] < LATEST_NS))
    if "stage" in fields:
        is_whole &= found["stage"] < len(STAGES)
    rows = np.flatnonzero(is_whole)
    if len(rows) == len(found) and (start_ns[1:] >= start_ns[:-1]).all():
        return found
    return found.take(rows[np.argsort(start_ns[rows], kind="stable")])


def trim(path: Path, log: StepLog) -> None:
    """Leave out the unused slots. By rename, since shortening a file that is still mapped is SIGBUS."""
    lines = (f"{name}\t{log.roles[name]}\n" if name in log.roles else f"{name}\n" for name in log.names)
    parts = {kind: records.tobytes() for kind, records in log.records.items()} | {
        NAMES: "".join(lines).encode()
    }
    fields = {kind: ring[0] for kind, ring in RINGS.items()} | {r.kind: r.fields for r in log.header.regions}
    regions = lay_out(
        [
            Region(kind, 0, len(part), len(part), log.has_wrapped(kind), fields.get(kind, {}))
            for kind, part in parts.items()
        ]
    )
    with appear_by_rename(path) as temporary, temporary.open("wb") as file:
        file.write(log.header._replace(is_trimmed=1, regions=regions).pack())
        for region in regions:
            file.seek(region.offset)
            file.write(parts[region.kind])
