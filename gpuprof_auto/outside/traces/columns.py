"""Operations on whole columns, so that Python runs once per distinct value and not once per event."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Column = NDArray[Any]
_Value = TypeVar("_Value", bound=Hashable)

NOT_FOUND = -1


class Codes(dict[_Value, int], Generic[_Value]):
    """`codes[value]` is the value's index in `codes.all`, where a new value is added."""

    def __init__(self, values: Iterable[_Value] = ()) -> None:
        self.all: list[_Value] = []
        for value in values:
            self[value]

    def __missing__(self, value: _Value) -> int:
        code = self[value] = len(self.all)
        self.all.append(value)
        return code

    def where(self, test: Callable[[_Value], object]) -> Column:
        """A mask by code."""
        return np.array([bool(test(value)) for value in self.all], dtype=bool)


def map_rows(function: Callable[..., Any], *columns: Column) -> Column:
    """Like `map`, for a function that returns an int, or a tuple of them to give that many columns."""
    codes, count = _encode(columns[0])
    for column in columns[1:]:
        more_codes, more = _encode(column)
        if more > 1:
            codes, count = _encode(codes.astype(np.int64) * more + more_codes)
    examples = np.empty(count, np.intp)
    examples[codes] = np.arange(len(codes))
    results = list(map(function, *(column[examples].tolist() for column in columns)))
    return np.array(results, np.int64).T.take(codes, axis=-1)


def _encode(column: Column) -> tuple[Column, int]:
    if len(column) and (column == column[0]).all():
        return np.zeros(len(column), np.int32), 1
    encoded = pa.array(column).dictionary_encode()
    return encoded.indices.to_numpy(), len(encoded.dictionary)


def look_up(
    sorted_keys: Column, wanted: Column, values: Column | None = None, default: int = NOT_FOUND
) -> Column:
    """The first position of each wanted key, or the value at that position."""
    if not len(sorted_keys) or not len(wanted):
        return np.full(len(wanted), default)
    lowest, highest = int(wanted.min()), int(wanted.max())
    if highest - lowest < 4 * len(wanted):  # ids mostly come in runs, where a table beats a search
        first, end = np.searchsorted(sorted_keys, lowest), np.searchsorted(sorted_keys, highest, "right")
        found = np.arange(first, end) if values is None else values[first:end]
        table = np.full(highest - lowest + 1, default)
        table[sorted_keys[first:end][::-1] - lowest] = found[::-1]
        return np.asarray(table.take(wanted - lowest))
    positions = np.searchsorted(sorted_keys, wanted).clip(max=len(sorted_keys) - 1)
    return np.where(
        sorted_keys[positions] == wanted, positions if values is None else values[positions], default
    )


def rows_where(mask: Column) -> Column:
    return np.flatnonzero(mask).astype(np.int32)


def groups(keys: Column, rows: Column) -> Iterator[tuple[int, Column]]:
    """Each distinct key, with the rows that have it, in their order. `keys[i]` is the key of `rows[i]`."""
    if len(rows):
        keys = keys.astype(np.min_scalar_type(keys.max()))  # NumPy sorts small integers in linear time
        order = np.argsort(keys, kind="stable")
        keys, rows = keys[order], rows[order]
        del order
        starts = np.r_[0, np.flatnonzero(keys[1:] != keys[:-1]) + 1]
        yield from zip(keys[starts].tolist(), np.split(rows, starts[1:]), strict=True)


def batches(length: int, size: int = 1 << 15) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))
