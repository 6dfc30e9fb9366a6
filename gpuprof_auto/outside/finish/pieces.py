"""The pieces of one capture as traces, and joined into one."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers.formats import read_trace
from gpuprof_auto.outside.traces.model import ANNOTATION, KERNEL, Trace
from gpuprof_auto.outside.traces.tracks import Tracks
from gpuprof_auto.outside.writer.combine import Combiner
from gpuprof_auto.outside.writer.json_writer import open_writer

_ANALYSE = "import sys; from torch_npu.profiler.profiler import analyse; analyse(sys.argv[1])"


@dataclass
class Contents:
    kernels: int = 0
    step_spans: int = 0
    repairs: list[str] = field(default_factory=list)

    def count(self, trace: Trace) -> None:
        self.kernels += int(trace.slices_of(KERNEL).sum())
        self.step_spans += int(
            (trace.slices_of(ANNOTATION) & trace.named(lambda n: n.startswith("step["))).sum()
        )
        self.repairs += trace.describe_repairs()


def join_pieces(pieces: list[Path], output: Path, header: dict[str, Any]) -> Contents:
    contents, tracks = Contents(), Tracks()
    with open_writer(output, tracks) as writer:
        combiner = Combiner(writer, tracks)
        for trace in map(read_trace, pieces):
            writer.header = writer.header or trace.header | {"baseTimeNanoseconds": trace.base_ns} | header
            contents.count(trace)
            # Kineto dates a record whose time it never learnt at or before the base.
            trace.events.start_ns.clip(min=0, out=trace.events.start_ns)
            tracks.processes.update(trace.tracks.processes)
            combiner.add(trace, trace.base_ns - writer.header["baseTimeNanoseconds"], lambda pid: pid)
    return contents


def ascend_trace(folder: Path) -> Path:
    """From an Ascend NPU's raw data, by torch_npu's own tool."""
    done = subprocess.run(
        [sys.executable, "-c", _ANALYSE, folder], capture_output=True, text=True, errors="replace"
    )
    if trace := next(folder.glob("*/ASCEND_PROFILER_OUTPUT/trace_view.json"), None):
        return trace
    last_words = (done.stderr or done.stdout).strip().rpartition("\n")[2]
    raise InputError(f"torch_npu made no trace of it ({last_words})")
