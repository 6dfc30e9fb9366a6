"""The graphs that were built during a trace. While a stream is captured, each launch adds a node."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from gpuprof_auto.outside.evidence.callers import Caller, find_callers
from gpuprof_auto.outside.evidence.intervals import Nesting
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes
from gpuprof_auto.outside.traces.model import ANNOTATION, DRIVER, GPU_WORK, NO_LINK, RUNTIME, Events, Trace

_NODE = re.compile(r"Launch\w*Kernel")
_BEGIN, _END = (re.compile(f"Stream{word}Capture") for word in ("Begin", "End"))
_LABEL = re.compile(r"capture_(\d{1,9})_")
_KERNEL_OF_CALL = r'"kernel":\s*"(?P<name>[^"]*)"'


@dataclass(frozen=True)
class CapturedGraph:
    """Its kernels, in the order of their launches."""

    kernels: tuple[str, ...]  # their names, which only ROCm records; else ""
    callers: tuple[Caller, ...]
    size: int | None  # the tokens that it was built for


def captured_graphs(trace: Trace) -> list[CapturedGraph]:
    begins, ends = (_calls(trace, pattern) for pattern in (_BEGIN, _END))
    if not len(begins):
        return []
    launches = _calls(trace, _NODE)
    has_run = np.isin(launches.link, trace.events.link[trace.slices_of(*GPU_WORK)]) & (
        launches.link != NO_LINK
    )
    launches = launches[~has_run]
    launches = launches[Nesting(launches.start_ns, launches.end_ns, launches.track).parent == NOT_FOUND]
    if not len(launches):
        return []
    callers = Codes[Caller]()
    caller = find_callers(trace, np.ones(len(trace.events), bool), launches, callers)
    found = pc.extract_regex(trace.args.take(launches.args), _KERNEL_OF_CALL)
    kernels = pc.struct_field(found, [0]).fill_null("").to_numpy(zero_copy_only=False)
    labels = trace.events[trace.slices_named(_LABEL.match, ANNOTATION)]
    graphs = []
    for began_ns, track in zip(begins.start_ns.tolist(), begins.track.tolist(), strict=True):
        later_ns = ends.start_ns[(ends.track == track) & (ends.start_ns >= began_ns)]
        rows = np.arange(
            *np.searchsorted(launches.start_ns, [began_ns, later_ns[0] if len(later_ns) else began_ns])
        )
        if len(rows := rows[launches.track[rows] == track]):
            around = labels.name[(labels.start_ns <= began_ns) & (began_ns < labels.end_ns)]
            size = next((int(m[1]) for code in around if (m := _LABEL.match(trace.names.all[code]))), None)
            graphs.append(
                CapturedGraph(tuple(kernels[rows]), tuple(callers.all[c] for c in caller[rows]), size)
            )
    return graphs


def _calls(trace: Trace, pattern: re.Pattern[str]) -> Events:
    calls = trace.events[trace.slices_named(pattern.search, RUNTIME, DRIVER)]
    return calls[np.argsort(calls.start_ns, kind="stable")]
