"""A GPU's samples, in two files that take turns, so that the last hours are always there."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import open_private, read_file
from gpuprof_auto.rundir.layout import RunDirectory

UNKNOWN = -1
# By their bits. Where several hold, the first is told.
REASONS = ("heat", "the power brake", "a hardware slowdown", "its power cap", "a clock setting")
HEAT, POWER_BRAKE, HARDWARE, POWER_CAP, CLOCK_SETTING = (1 << bit for bit in range(len(REASONS)))

RECORD = struct.Struct("<8q")
_MOST_BYTES = 1 << 20  # four and a half hours


class Sample(NamedTuple):
    unix_ns: int
    clock_mhz: int
    max_clock_mhz: int
    reasons: int
    temperature_c: int
    power_w: int
    corrected_errors: int  # these two since the driver was loaded
    uncorrected_errors: int


def save_sample(run: RunDirectory, uuid: str, sample: Sample) -> None:
    run.history.mkdir(mode=0o700, exist_ok=True)
    older, newer = _files(run, uuid)
    with open_private(newer) as file:
        file.truncate(size := file.tell() - file.tell() % RECORD.size)  # a full disk may have cut one short
        file.write(RECORD.pack(*sample))
    if size >= _MOST_BYTES:
        newer.replace(older)


def read_records(run: RunDirectory, uuid: str) -> bytes:
    contents = []
    for path in _files(run, uuid):
        with suppress(InputError):
            contents.append(read_file(path))
    return b"".join(content[: len(content) - len(content) % RECORD.size] for content in contents)


def _files(run: RunDirectory, uuid: str) -> tuple[Path, Path]:
    return run.history / f"gpu-{uuid}.old", run.history / f"gpu-{uuid}.bin"
