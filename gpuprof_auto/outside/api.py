"""The commands that are also Python functions. What a command would print, they log as warnings."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from gpuprof_auto.outside.merge.merge import merge
from gpuprof_auto.outside.writer.convert import convert

_Path = str | os.PathLike[str]

_logger = logging.getLogger("gpuprof_auto")


def rpd_to_chrome_trace(
    input_rpd: _Path,
    output_json: _Path | None = None,
    start: str | float | None = "0%",
    end: str | float | None = "100%",
    format: str = "object",
) -> Path:
    """Convert an RPD or Nsight Systems SQLite file to a Perfetto trace, and return that file's path.

    The output is by default the input with the suffix .trace.json.gz, and is gzipped if it ends in .gz.
    `start` and `end` are percentages, or microseconds on the file's own clock. `format` is "object" or
    "array". Raises ValueError for bad input.
    """
    written = convert(Path(input_rpd), None if output_json is None else Path(output_json), start, end, format)
    for note in written.notes:
        _logger.warning(note)
    return written.path


def merge_traces(paths: _Path | Iterable[_Path], output: _Path) -> Path:
    """Merge trace files, or folders of them, into one trace of all ranks, and return its path.

    Raises ValueError for bad input.
    """
    merged = merge(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths), Path(output))
    for note in merged.notes + merged.missing:
        _logger.warning(note)
    return merged.path
