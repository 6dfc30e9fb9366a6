"""Pairing a replay's kernels with the launches that built its graph. In doubt, a kernel gets no name."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpuprof_auto.outside.evidence.callers import Caller
from gpuprof_auto.outside.evidence.kinds import kind_of_work
from gpuprof_auto.outside.graphs.captured import CapturedGraph
from gpuprof_auto.outside.traces.kernel_names import own_name

_LEAST_AGREEING = 0.9
# An operator of such a kind launches kernels of no other of these.
_TELLING_KINDS = {"matmul", "norm", "rotary", "activation", "kv cache", "communication"}
_MATMUL_OPERATORS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::_scaled_mm")

Paired = tuple[Caller | None, ...]


class Replay(NamedTuple):
    kernels: tuple[str, ...]  # in the order of their starts
    has_branches: bool  # they ran on several streams, so their order may not be that of their launches


def pair(replay: Replay, graph: CapturedGraph) -> Paired | None:
    """None if it is another graph."""
    if len(replay.kernels) != len(graph.kernels):
        return None
    if not all(graph.kernels):
        return graph.callers if not replay.has_branches and _is_plausible(replay, graph) else None
    ran, built = (list(map(own_name, names)) for names in (replay.kernels, graph.kernels))
    if not replay.has_branches:
        return graph.callers if ran == built else None
    if sorted(ran) != sorted(built):
        return None
    by_name = defaultdict(list)
    for name, caller in zip(built, graph.callers, strict=True):
        by_name[name].append(caller)
    agreed = {name: agreed_on(callers) for name, callers in by_name.items()}
    return tuple(agreed[name] for name in ran)


def agreed_on(callers: Sequence[Caller | None]) -> Caller | None:
    """What all of them say. None if their operators differ."""
    first = callers[0]
    if first is None or any(other is None or other.operator != first.operator for other in callers):
        return None
    fields = zip(*filter(None, callers), strict=True)
    return Caller._make(
        own[0] if len(set(own)) == 1 else unknown for own, unknown in zip(fields, Caller(), strict=True)
    )


def _is_plausible(replay: Replay, graph: CapturedGraph) -> bool:
    """CUDA's launches do not name their kernels. So the kernels must be what such operators launch."""
    kinds = [
        (kind_of_work(c.operator), kind_of_work(k))
        for c, k in zip(graph.callers, replay.kernels, strict=True)
    ]
    if any(wanted in _TELLING_KINDS and got == "attention" for wanted, got in kinds):
        return False
    agree = [wanted == got for wanted, got in kinds if {wanted, got} <= _TELLING_KINDS]
    agree += [
        got in ("matmul", "other", "moe")
        for caller, (_, got) in zip(graph.callers, kinds, strict=True)
        if caller.operator in _MATMUL_OPERATORS
    ]
    # The same operator, on the same shapes, launches the same kernels each time.
    by_use: defaultdict[tuple[Caller, int], Counter[str]] = defaultdict(Counter)
    before, turn = None, 0
    for caller, kernel in zip(graph.callers, replay.kernels, strict=True):
        before, turn = caller, turn + 1 if caller == before else 0
        if caller.shapes:
            by_use[caller._replace(layer=0), turn][kernel] += 1
    usual = sum(max(kernels.values()) for kernels in by_use.values())
    is_steady = usual >= _LEAST_AGREEING * sum(kernels.total() for kernels in by_use.values())
    return is_steady and any(agree) and sum(agree) >= _LEAST_AGREEING * len(agree)
