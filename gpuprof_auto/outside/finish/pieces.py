"""Joining the pieces of one capture."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuprof_auto.outside.readers.formats import read_trace
from gpuprof_auto.outside.traces.model import ANNOTATION, KERNEL, Trace
from gpuprof_auto.outside.traces.tracks import Tracks
from gpuprof_auto.outside.writer.combine import Combiner
from gpuprof_auto.outside.writer.json_writer import open_writer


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
