"""A step log as columns, in the order of time. It may be read while it is being written."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import appear_by_rename
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.rundir.step_log import NAMES, PAGE, RINGS, Fields, Header, Region, lay_out
from gpuprof_auto.settings.windows import STAGES

_LATEST_NS = 2**61


@dataclass(frozen=True)
class StepLog:
    """Record arrays, with the fields that `rundir.step_log` names. An `end_ns` of 0 means still open."""

    header: Header
    names: list[str]
    roles: dict[str, str]  # by name
    records: dict[str, Column]  # by kind; of a kind that we do not know, its bytes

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
        kinds = [kind for kind in RINGS if self.has_come_round(kind) or (kind == "steps" and lacks_steps)]
        was_idle = not len(self.steps) or bool(self.steps["follows_idle"].any())
        return [
            kind
            for kind in kinds
            if kind not in ["device_steps", "results", "request_ids", "loads"] + ["idle_spans"] * was_idle
        ]

    def has_come_round(self, kind: str) -> bool:
        return any(region.has_come_round for region in self.header.regions if region.kind == kind)


def record_type(fields: Fields) -> np.dtype:
    return np.dtype(
        [(name, f"S{code[:-1]}" if code[-1:] == "s" else f"<{code}") for name, code in fields.items()]
    )


def read_step_log(path: Path) -> StepLog:
    """Torn records are skipped, as is whatever a file that was cut short lacks."""
    try:
        with path.open("rb") as file:
            header, size = Header.unpack(file.read(PAGE)), os.fstat(file.fileno()).st_size
            contents = {}
            for region in header.regions:
                file.seek(min(region.offset, size))
                contents[region.kind] = file.read(min(region.used, region.size, size)), region.fields
        if abs(header.unix_minus_monotonic_ns) >= 2 * _LATEST_NS:
            raise ValueError("its header is damaged")
        names, _ = contents.pop(NAMES, (b"", {}))
        known = {kind: _records(kind, *contents.pop(kind, (b"", RINGS[kind][0]))) for kind in RINGS}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    unknown = {kind: np.frombuffer(content, np.uint8) for kind, (content, _) in contents.items()}
    lines = [line.partition("\t") for line in names.rstrip(b"\0").decode(errors="replace").split("\n")[:-1]]
    roles = {name: role for name, _, role in lines if role}
    return StepLog(header, [name for name, _, _ in lines], roles, known | unknown)


def _records(kind: str, content: bytes, fields: Fields) -> Column:
    """A later release may add fields, which are kept."""
    if not RINGS[kind][0].items() <= fields.items():
        raise ValueError("its header is damaged")
    try:
        record = record_type(fields)
        found = np.frombuffer(content, record, len(content) // record.itemsize)
    except (TypeError, SyntaxError):
        raise ValueError("its header is damaged") from None
    start_ns = found["start_ns"]
    is_whole = (start_ns > 0) & (start_ns < _LATEST_NS)
    if "end_ns" in fields:
        is_whole &= (found["end_ns"] == 0) | ((found["end_ns"] >= start_ns) & (found["end_ns"] < _LATEST_NS))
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
            Region(kind, 0, len(part), len(part), log.has_come_round(kind), fields.get(kind, {}))
            for kind, part in parts.items()
        ]
    )
    with appear_by_rename(path) as temporary, temporary.open("wb") as file:
        file.write(log.header._replace(is_trimmed=1, regions=regions).pack())
        for region in regions:
            file.seek(region.offset)
            file.write(parts[region.kind])
