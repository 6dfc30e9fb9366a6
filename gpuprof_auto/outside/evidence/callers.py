"""What the host was in when it launched a kernel: the operator, and the modules around that."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from gpuprof_auto.outside.evidence.intervals import Nesting
from gpuprof_auto.outside.evidence.kinds import kind_of_layer
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, map_rows
from gpuprof_auto.outside.traces.model import ANNOTATION, OPERATOR, PYTHON_FRAME, Events, Trace

NO_LAYER = -1

_FRAME_OF_MODULE = re.compile(r"nn\.Module: (\w+)_(\d{1,9})$")
_PATH_IN_LAYER = re.compile(r"((?:[A-Za-z_]\w*\.)+)(\d{1,9})(\.\w+)*$")
_NVTX_OPERATOR = re.compile(r"\w+::\w+, (seq|op_id|sizes) = ")  # torch's emit_nvtx
_COMPILED_PARTS = ("GraphModule", "OptimizedModule")
_DIMS = r'"Input [Dd]ims":\s*(?P<dims>\[[][\d\s,-]*\])'
_ONE_TENSOR = re.compile(r"\[[\d,-]+\]")


class Caller(NamedTuple):
    """A text is empty where the trace does not tell."""

    operator: str = ""  # the innermost
    outer_operator: str = ""
    shapes: str = ""
    modules: tuple[str, ...] = ()  # by class, or by path with * for an index; the outermost first
    layer: int = NO_LAYER


def find_operators(trace: Trace, on_host: Column) -> Events:
    mask = trace.slices_of(OPERATOR) | trace.slices_named(_NVTX_OPERATOR.match, ANNOTATION)
    return trace.events[mask & on_host]


def operator_name(name: str) -> str:
    return name.partition(", ")[0] if _NVTX_OPERATOR.match(name) else name


def find_callers(
    trace: Trace, on_host: Column, calls: Events, callers: Codes[Caller], layer_heads: Collection[str] = ()
) -> Column:
    """A code into `callers` for each call. `layer_heads` are what the paths of --layers begin with."""
    operators, names = find_operators(trace, on_host), trace.names.all
    nesting = Nesting(operators.start_ns, operators.end_ns, operators.track)
    inner = nesting.innermost(calls.start_ns, calls.track)
    shapes, shapes_code = _shapes(trace, operators, inner)
    name_of = np.r_[operators.name, NOT_FOUND]
    places, place = _places_in_model(trace, on_host, calls, layer_heads)

    def describe(operator: int, outer: int, shapes_code: int, place: int) -> int:
        both = (operator_name(names[code]) if code != NOT_FOUND else "" for code in (operator, outer))
        return callers[Caller._make([*both, shapes[shapes_code], *places[place]])]

    return map_rows(describe, name_of[inner], name_of[nesting.outermost(inner)], shapes_code, place)


def _shapes(trace: Trace, operators: Events, rows: Column) -> tuple[list[str], Column]:
    """Such as `[32, 4096] [4096, 6144]`."""
    codes = np.zeros(len(rows), np.int64)
    found = pc.extract_regex(trace.args.take(operators.args[rows[rows != NOT_FOUND]]), _DIMS)
    distinct = pc.struct_field(found, [0]).fill_null("").dictionary_encode()
    codes[rows != NOT_FOUND] = distinct.indices.to_numpy() + 1
    tensors = (_ONE_TENSOR.findall("".join(dims.split())) for dims in distinct.dictionary.to_pylist())
    return ["", *(" ".join(own).replace(",", ", ") for own in tensors)], codes


def _places_in_model(
    trace: Trace, on_host: Column, calls: Events, layer_heads: Collection[str]
) -> tuple[list[tuple[tuple[str, ...], int]], Column]:
    """The distinct modules and layers, and each call's index into them."""

    def is_path(name: str) -> bool:
        return name.partition(".")[0] in layer_heads or bool(_PATH_IN_LAYER.match(name))

    mask = trace.slices_named(is_path, ANNOTATION) & on_host
    if not mask.any():
        mask = trace.slices_named(_FRAME_OF_MODULE.match, PYTHON_FRAME) & on_host
    modules = trace.events[mask]
    nesting = Nesting(modules.start_ns, modules.end_ns, modules.track)
    paths, path_of_row = Codes[tuple[str, ...]]([()]), [0] * (len(modules) + 1)
    parents, codes = nesting.parent.tolist(), modules.name.tolist()
    for row in np.lexsort((-modules.end_ns, modules.start_ns)).tolist():
        path_of_row[row] = paths[paths.all[path_of_row[parents[row]]] + (trace.names.all[codes[row]],)]
    path = np.array(path_of_row)[nesting.innermost(calls.start_ns, calls.track)]
    parts = [[_kind_and_index(name) for name in names] for names in paths.all]
    layer_kind = _kind_that_repeats(parts, np.bincount(path, minlength=len(parts)))
    places = [
        (tuple(kind for kind, _ in own), next((index for kind, index in own if kind == layer_kind), NO_LAYER))
        for own in parts
    ]
    return places, path


@lru_cache(1 << 14)
def _kind_and_index(name: str) -> tuple[str, int]:
    if frame := _FRAME_OF_MODULE.match(name):
        return frame[1], NO_LAYER if frame[1] in _COMPILED_PARTS else int(frame[2])
    in_layer = _PATH_IN_LAYER.match(name)
    return kind_of_layer(name), int(in_layer[2]) if in_layer else NO_LAYER


def _kind_that_repeats(parts: list[list[tuple[str, int]]], launches: Column) -> str | None:
    """The layers are the kind of module, among those with several instances, that launches most."""
    indexes: dict[str, set[int]] = {}
    totals: dict[str, int] = {}
    for own, count in zip(parts, launches.tolist(), strict=True):
        if count:
            for kind, index in dict(reversed(own)).items():
                indexes.setdefault(kind, set()).add(index)
                totals[kind] = totals.get(kind, 0) + count
    depths = {kind: depth for own in parts for depth, (kind, _) in enumerate(own)}
    repeated = [kind for kind in totals if len(indexes[kind]) > 1 and 2 * totals[kind] > max(totals.values())]
    return max(repeated, key=lambda kind: (totals[kind], -depths[kind]), default=None)
