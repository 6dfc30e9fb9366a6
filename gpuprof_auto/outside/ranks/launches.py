"""The most that a late host can have cost, by when it launched its collectives.

Hosts launch ahead of their GPUs. If they barely keep up, one that runs 1 ms behind makes its peers wait 1 ms
in every collective, though the step is only 1 ms longer. The lag counts anew only once the hosts have synced.
"""

import numpy as np

from gpuprof_auto.outside.evidence.kernels import Collectives
from gpuprof_auto.outside.ranks.lateness import over_peers
from gpuprof_auto.outside.traces.columns import Column


def bounds_of_lag(by_rank: list[Collectives], cuts: Column) -> tuple[Column, Column]:
    """The least and the most, as ranks by the parts between `cuts`, which are rows of each rank's own."""
    places = cuts - cuts[:, :1]
    if cuts.shape[1] < 2 or (places != places[0]).any():  # their collectives do not pair off
        unbounded = np.full((len(cuts), max(cuts.shape[1] - 1, 0)), np.inf)
        return -unbounded, unbounded
    spans = [(found, slice(own[0] + 1, own[-1] + 1)) for found, own in zip(by_rank, cuts, strict=True)]
    lag_ns = -over_peers(np.array([found.lead_ns[rows] for found, rows in spans], float))
    counts_anew = np.any([found.follows_sync[rows] for found, rows in spans], axis=0)
    part_starts = places[0, :-1]
    counts_anew[part_starts] = True
    starts = np.flatnonzero(counts_anew)

    def total(extreme: np.ufunc) -> Column:
        return np.add.reduceat(
            extreme(extreme.reduceat(lag_ns, starts, axis=1), 0), np.searchsorted(starts, part_starts), axis=1
        )

    return total(np.minimum), total(np.maximum)
