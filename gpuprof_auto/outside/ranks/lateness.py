"""Whether a rank's excess over its peers is real, and how it is spread over the steps."""

from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.traces.columns import Column

HOST_THRESHOLD = 0.05  # of a step
DEVICE_THRESHOLD = 0.06  # of the peers' GPU time; sound GPUs of one model differ by a few percent
FEWEST_STEPS = 4

_SIGMAS, _SIGMAS_AFTER_SEARCH = 2.6, 4
_FEWEST_FOR_A_PATTERN = 24
_BLOCKS = 8


class Lateness(NamedTuple):
    pattern: str | None  # constant, since or intermittent; None unless it is late
    is_clear: bool
    first: int  # the position of the first late step
    excess_ns: float  # a step, from there on
    share: float


class Others:
    """The median of each column without one row, for a matrix of ranks by steps. NaN is absent."""

    def __init__(self, values: Column) -> None:
        ordered, others = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0) - 1
        middles = ((others - 1) // 2).clip(min=0), (others // 2).clip(min=0)
        last, columns = len(values) - 1, np.arange(values.shape[1])
        self._pairs = [(ordered[i, columns], ordered[np.minimum(i + 1, last), columns]) for i in middles]

    def median_without(self, row: Column) -> Column:
        low, high = (np.where(row > middle, middle, next_up) for middle, next_up in self._pairs)
        return np.asarray((low + high) / 2)


def over_peers(values: Column) -> Column:
    return np.asarray(values - Others(values).median_without(values), np.float32)


def judge(excess_ns: Column, base_ns: Column, threshold: float, peers_excess_ns: float = 0) -> Lateness:
    """`peers_excess_ns` is how late the typical peer is, counting only its late steps."""
    shares, count = excess_ns / base_ns.clip(min=1), len(excess_ns)
    mean_share = float(excess_ns.sum() / max(base_ns.sum(), 1))
    if count < FEWEST_STEPS:
        return Lateness(None, False, 0, float(excess_ns.sum() / max(count, 1)), mean_share)

    def typical(pattern: str, first: int) -> Lateness:
        return Lateness(
            pattern, False, first, float(np.median(excess_ns[first:])), float(np.median(shares[first:]))
        )

    first = count - 1 - int(np.argmax(np.cumsum(np.where(shares > threshold, 1, -1)[::-1])))
    if (
        min(first, count - first) >= max(_FEWEST_FOR_A_PATTERN // 2, count // 20)
        and np.median(shares[:first]) < threshold / 2
        and count - first >= _FEWEST_FOR_A_PATTERN
        and _median_bounds(shares[first:], _SIGMAS_AFTER_SEARCH)[0] > threshold
    ):
        return typical("since", first)
    lowest, highest = _median_bounds(shares, _SIGMAS)
    if lowest > threshold:
        return typical("constant", 0)
    mean_ns = float(excess_ns.mean())
    if count >= _FEWEST_FOR_A_PATTERN and mean_share > threshold and mean_ns > 2 * peers_excess_ns:
        by_block = _in_blocks(excess_ns).sum(axis=-1) / _in_blocks(base_ns).sum(axis=-1).clip(min=1)
        if (by_block > threshold / 2).sum() >= _BLOCKS - 1:
            return Lateness("intermittent", False, 0, mean_ns, mean_share)
    is_usually_on_time = count >= _FEWEST_FOR_A_PATTERN and max(mean_share, np.median(shares)) < threshold
    is_clear = highest < 2 * threshold or is_usually_on_time
    return Lateness(None, bool(is_clear), 0, mean_ns, mean_share)


def judge_group(excess_ns: Column, base_ns: Column, threshold: float) -> tuple[list[Lateness], float | None]:
    """Of ranks by steps. Also gives the cost of a step's last arrival, if that rotates among the ranks."""
    count = excess_ns.shape[1]
    late_ns = excess_ns.clip(min=0).sum(axis=1, keepdims=True) / max(count, 1)
    of_peers = (late_ns - over_peers(late_ns))[:, 0]
    judged = [judge(row, base_ns, threshold, peers) for row, peers in zip(excess_ns, of_peers, strict=True)]
    if count < _FEWEST_FOR_A_PATTERN:
        return judged, None
    worst_ns = excess_ns.max(axis=0)
    # In most steps of a block, since on a noisy host the median of a few steps favours either rank.
    is_late = np.quantile(_in_blocks(excess_ns / base_ns.clip(min=1)), 0.25, axis=-1) > threshold
    late_blocks = is_late.any(axis=0).sum()
    if late_blocks > _BLOCKS / 2 and is_late.sum(axis=1).max() < 0.7 * late_blocks:
        return [one._replace(pattern=None, is_clear=True) for one in judged], float(np.median(worst_ns))
    is_jumping = np.median(worst_ns / base_ns.clip(min=1)) > 1.5 * threshold
    return judged, float(np.median(worst_ns)) if is_jumping and not any(
        one.pattern for one in judged
    ) else None


def _median_bounds(values: Column, sigmas: float) -> tuple[float, float]:
    """From order statistics, which assume nothing about the shape of the noise."""
    ordered, inset = np.sort(values), max(0, int(len(values) / 2 - sigmas / 2 * len(values) ** 0.5))
    return ordered[inset], ordered[-1 - inset]


def _in_blocks(values: Column) -> Column:
    whole = values.shape[-1] // _BLOCKS * _BLOCKS
    return values[..., -whole:].reshape(*values.shape[:-1], _BLOCKS, -1)
