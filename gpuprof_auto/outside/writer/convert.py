"""One file, in any format that we read, to a Perfetto trace."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import check_output
from gpuprof_auto.outside.graphs.library import GraphLibrary
from gpuprof_auto.outside.readers.archives import file_on_disk
from gpuprof_auto.outside.readers.formats import read_trace
from gpuprof_auto.outside.traces.clip import WHOLE, TimeRange, parse_bound, resolve_window
from gpuprof_auto.outside.traces.model import Trace
from gpuprof_auto.outside.writer.draw import draw
from gpuprof_auto.outside.writer.graph_names import add_graph_names
from gpuprof_auto.outside.writer.json_writer import open_writer

FORMATS = ("object", "array")
# Most viewers read microseconds into a float, which holds nanoseconds only up to here.
_LATEST_EXACT_NS = 2**42 * 1000
_SECOND_NS = 10**9


class Written(NamedTuple):
    path: Path
    slices: int
    notes: list[str]


def convert(
    source: Path,
    output: Path | None,
    start: str | float | None,
    end: str | float | None,
    form: str,
    graph_captures: Sequence[Path] = (),
) -> Written:
    if form not in FORMATS:
        raise InputError(f"bad format {form!r}: expected {' or '.join(FORMATS)}")
    bounds = parse_bound("start", start), parse_bound("end", end)
    is_unnamed = output is None
    if is_unnamed and not source.is_dir():
        name = re.sub(r"\.(gz|zst|zip)$", "", source.name) or "trace"
        output = file_on_disk(source).with_name(name).with_suffix(".trace.json.gz")
    if output is not None and file_on_disk(source).exists():
        check_output(output, [file_on_disk(source), *graph_captures])
    graphs, trace = GraphLibrary(graph_captures), read_trace(source)
    add_graph_names(trace, source, graphs)
    graphs.check_given()
    assert output is not None
    window = resolve_window(trace, *bounds)
    notes = [f"{source}: {repair}" for repair in trace.describe_repairs()] + graphs.problems
    if bounds[0] and bounds[0].value and window.start_ns == WHOLE.start_ns:
        first_us = trace.time_range_ns()[0] // 1000
        notes.append(f"the start cuts nothing: times are on the trace's own clock, from {first_us} us")
    if is_unnamed and output.exists():
        notes.append(f"replaced {output}")
    slices = write_trace(trace, output, window, as_array=form == "array")
    if not slices and window != WHOLE:
        notes.append("no slice lies in that window: the trace is idle there")
    return Written(output, slices, notes)


def write_trace(trace: Trace, output: Path, window: TimeRange = WHOLE, as_array: bool = False) -> int:
    """Returns the number of slices."""
    first_ns, last_ns = trace.time_range_ns()
    shift_ns = 0 if first_ns >= 0 and last_ns < _LATEST_EXACT_NS else -(first_ns // _SECOND_NS * _SECOND_NS)
    with open_writer(output, trace.tracks, as_array) as writer:
        writer.header = trace.header | {"baseTimeNanoseconds": trace.base_ns - shift_ns}
        for part in draw(trace, window):
            writer.write(part, shift_ns)
    return writer.slices
