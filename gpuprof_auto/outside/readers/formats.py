"""Telling a file's format by its content, and handing it to that format's reader."""

import json
import shlex
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers.archives import file_on_disk, files_in_zip, is_zip
from gpuprof_auto.outside.readers.database import Database, open_database
from gpuprof_auto.outside.readers.decompress import read_blocks
from gpuprof_auto.outside.readers.kineto import read_kineto
from gpuprof_auto.outside.readers.nsight import read_nsight
from gpuprof_auto.outside.readers.rocpd import read_rocpd
from gpuprof_auto.outside.readers.rpd import read_rpd
from gpuprof_auto.outside.readers.times import repair_times
from gpuprof_auto.outside.traces.model import Trace

MERGE_KEY = "gpuprof_merged"  # the first key of a merged trace

_SQLITE = b"SQLite format 3\0"
_EMPTY_GZIP_BYTES = 300  # at most, with a long name in the header
_EXPECTED = "expected a torch trace in JSON, an RPD or rocpd file, or an Nsight Systems SQLite export"
_OTHER_FORMATS = {
    (b"PK\3\4", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ", b"\x1f\x8b"): "it is an archive: unpack it first",
    (b"version https://git-lfs",): "it is a Git LFS pointer: fetch the file with git lfs pull",
    (
        b"\x80\x02",
        b"\x80\x03",
        b"\x80\x04",
        b"\x80\x05",
    ): "it is a pickle: open a memory snapshot in PyTorch's viewer",
}


def read_trace(path: Path) -> Trace:
    """Reads all that can be read; `repairs` says what was mended or lost."""
    try:
        trace = _read(_only_trace_in(path) if is_zip(path) else path, Counter())
        if not len(trace.events):
            causes = [
                *trace.describe_repairs(),
                "it holds no events: was the profiler on while the program ran?",
            ]
            raise InputError("; ".join(causes))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    repair_times(trace)
    return trace


def looks_like_trace(path: Path) -> bool:
    """A quick look, for choosing among the files of a folder."""
    try:
        start = _first_block(path)
    except (InputError, OSError):
        return False
    text = _as_text(start)
    return start.startswith(_SQLITE) or (
        text[:1] in ("{", "[") and ('"traceEvents"' in text or '"ph"' in text)
    )


def is_merged(path: Path) -> bool:
    with suppress(InputError, OSError):
        return _first_block(path).startswith(f'{{"{MERGE_KEY}"'.encode())
    return False


def _only_trace_in(archive: Path) -> Path:
    files = files_in_zip(archive)
    traces = files if len(files) == 1 else list(islice(filter(looks_like_trace, files), 2))
    if len(traces) > 1:
        raise InputError(f"it holds several traces: merge them, or give one, such as {traces[0]}")
    if not traces:
        raise InputError(f"it holds no trace; {_EXPECTED}")
    return traces[0]


def _read(path: Path, repairs: Counter[str]) -> Trace:
    if path.exists() and not path.is_file():
        raise InputError(
            "it is a folder: give one file in it" if path.is_dir() else "it is not a regular file"
        )
    start = _first_block(path)
    if start.startswith(_SQLITE):
        with open_database(path, repairs) as database:
            return _read_database(database)
    if _as_text(start)[:1] in ("{", "["):
        return read_kineto(filter(None, read_blocks(path, repairs)), repairs)
    if not start and file_on_disk(path) == path and path.stat().st_size > _EMPTY_GZIP_BYTES:
        raise InputError("its compressed data is damaged from the start: copy it again")
    raise InputError(_why_not(path, start))


def _read_database(database: Database) -> Trace:
    if database.has("rocpd_op") or database.has("rocpd_api"):
        return read_rpd(database)
    if any(name.startswith("rocpd_kernel_dispatch") for name in database.names):
        return read_rocpd(database)
    if database.has("StringIds"):
        return read_nsight(database)
    raise InputError(f"it is some other SQLite database; {_EXPECTED}")


def _first_block(path: Path) -> bytes:
    return next(filter(None, read_blocks(path, Counter())), b"")


def _as_text(start: bytes) -> str:
    return start.decode(json.detect_encoding(start), "replace").lstrip()


def _why_not(path: Path, start: bytes) -> str:
    if not start.strip():
        return "it is empty: its profiler was killed before writing, or the copy failed"
    if start.startswith(b"NVIDIA Tegra Profiler") or path.suffix in (".nsys-rep", ".qdrep"):
        return f"it is an Nsight Systems report: first run nsys export --type sqlite {shlex.quote(str(path))}"
    if start[257:262] == b"ustar":
        return "it is an archive: unpack it first"
    return next((why for magic, why in _OTHER_FORMATS.items() if start.startswith(magic)), _EXPECTED)
