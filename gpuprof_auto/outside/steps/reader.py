"""A step log as columns, in the order of time. It may be read while it is being written."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import appear_by_rename
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.rundir.step_log import SPAN_FIELDS, STACK_FIELDS, STEP_FIELDS, Header, Region, lay_out
from gpuprof_auto.settings.windows import STAGES

_LATEST_NS = 2**61
SPAN_RECORD, STEP_RECORD, STACK_RECORD = (
    np.dtype([(name, f"S{code[:-1]}" if code.endswith("s") else f"<{code}") for name, code in fields.items()])
    for fields in (SPAN_FIELDS, STEP_FIELDS, STACK_FIELDS)
)


@dataclass(frozen=True)
class StepLog:
    """Record arrays, with the fields that `rundir.step_log` names. An `end_ns` of 0 means still open."""

    header: Header
    names: list[str]
    steps: Column
    spans: Column
    idle_spans: Column
    pauses: Column
    stacks: Column

    def name(self, code: int) -> str:
        return self.names[code] if 0 <= code < len(self.names) else "(unnamed)"


def read_step_log(path: Path) -> StepLog:
    """Torn records are skipped, as is whatever a file that was cut short lacks."""
    content = path.read_bytes()
    try:
        header = Header.unpack(content)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None

    def records(region: Region, kind: np.dtype) -> Column:
        part = memoryview(content)[region.offset : region.offset + region.size]
        found = np.frombuffer(part, kind, len(part) // kind.itemsize)
        start_ns = found["start_ns"]
        is_whole = (start_ns > 0) & (start_ns < _LATEST_NS)
        if kind != STACK_RECORD:
            is_whole &= (found["end_ns"] == 0) | (
                (found["end_ns"] >= start_ns) & (found["end_ns"] < _LATEST_NS)
            )
        if kind == STEP_RECORD:
            is_whole &= found["stage"] < len(STAGES)
        rows = np.flatnonzero(is_whole)
        return found.take(rows[np.argsort(start_ns[rows], kind="stable")])

    names = (
        content[header.names.offset : sum(header.names)]
        .rstrip(b"\0")
        .decode(errors="replace")
        .split("\n")[:-1]
    )
    spans = (records(region, SPAN_RECORD) for region in (header.spans, header.idle_spans, header.pauses))
    return StepLog(
        header, names, records(header.steps, STEP_RECORD), *spans, records(header.stacks, STACK_RECORD)
    )  # type: ignore[call-arg]


def trim(path: Path, log: StepLog) -> None:
    """Leave out the unused slots. By rename, since shortening a file that is still mapped is SIGBUS."""
    parts = ["".join(f"{name}\n" for name in log.names).encode()]
    parts += [records.tobytes() for records in (log.steps, log.spans, log.idle_spans, log.pauses, log.stacks)]
    regions = lay_out([len(part) for part in parts])
    with appear_by_rename(path) as temporary, temporary.open("wb") as file:
        file.write(Header(log.header.unix_minus_monotonic_ns, log.header.main_thread, 1, *regions).pack())
        for region, part in zip(regions, parts, strict=True):
            file.seek(region.offset)
            file.write(part)
