"""A model's layers, from how its kernels repeat."""

from collections import Counter
from itertools import pairwise

import numpy as np

from gpuprof_auto.outside.evidence.callers import NO_LAYER
from gpuprof_auto.outside.traces.columns import Column

_FEWEST_LAYERS = _FEWEST_KERNELS = 3
_LEAST_ALIKE = 0.6  # of the layers have the same kernels as some other


def layers_by_repetition(names: Column) -> Column:
    """The layer of each kernel of one forward, given in the order of their launches.

    Most kernels run once in each layer, so the commonest count is that of the layers. The shortest period
    would mislead where two kinds of layer alternate.
    """
    layer = np.full(len(names), NO_LAYER)
    _, first, counts = np.unique(names, return_index=True, return_counts=True)
    commonness = np.bincount(counts[counts >= _FEWEST_LAYERS], minlength=1)
    if commonness.max() < _FEWEST_KERNELS:
        return layer
    count = int(commonness.argmax())
    starts = np.flatnonzero(names == names[first[counts == count].min()])
    while starts[0] and _begins_each_layer(names, starts - 1):
        starts -= 1
    whole = [tuple(names[start:end].tolist()) for start, end in pairwise(starts)]
    alike = sum(times for times in Counter(whole).values() if times > 1)
    if alike < _LEAST_ALIKE * len(whole):
        return layer
    last = names[starts[-1] :].tolist()
    end = starts[-1] + max(_shared_length(last, earlier) for earlier in set(whole))
    if 2 * (end - starts[0]) >= len(names):
        layer[starts[0] : end] = np.repeat(np.arange(count), np.diff(starts, append=end))
    return layer


def _begins_each_layer(names: Column, starts: Column) -> bool:
    return bool((names[starts] == names[starts[0]]).all())


def _shared_length(one: list[int], other: tuple[int, ...]) -> int:
    differs = (index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differs, min(len(one), len(other)))
