"""Which collective of one rank is which of another."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpuprof_auto.outside.merge.clocks import best_index_shift
from gpuprof_auto.outside.traces.columns import Column


def match_commonest(names: Sequence[Column], ends_ns: Sequence[Column]) -> Column | None:
    """Ranks by matching collectives, as rows of each rank's own. Only the commonest kind is needed."""
    counts = [Counter(own.tolist()) for own in names]
    name = max(counts[0], key=lambda name: min(count[name] for count in counts), default=None)
    return match([np.flatnonzero(own == name) for own in names], ends_ns)


def match(rows: Sequence[Column], ends_ns: Sequence[Column]) -> Column | None:
    """Those of `rows` that all ranks have, as a matrix."""
    if not all(map(len, rows)):
        return None
    ends = [own_ns[own] for own_ns, own in zip(ends_ns, rows, strict=True)]
    slips = [0, *(best_index_shift(ends[0], own) for own in ends[1:])]
    shared = np.arange(max(slips), min(len(own) + slip for own, slip in zip(rows, slips, strict=True)))
    return (
        np.array([own[shared - slip] for own, slip in zip(rows, slips, strict=True)]) if len(shared) else None
    )
