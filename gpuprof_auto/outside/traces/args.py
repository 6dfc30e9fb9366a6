"""Reading and changing one integer in many events' arguments, without parsing the rest."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuprof_auto.outside.traces.columns import Column, rows_where
from gpuprof_auto.outside.traces.model import Trace

CORRELATION = "correlation"


class Split(NamedTuple):
    """The texts that have the key, cut around its value."""

    codes: Column
    before: pa.Array
    values: Column
    after: pa.Array


def concatenate(*parts: pa.Array | str) -> pa.Array:
    """Row by row."""
    typed = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*typed)


def as_text(numbers: Column) -> pa.Array:
    return pa.array(numbers).cast(pa.large_string())


def split_at(trace: Trace, key: str, among: Column) -> Split:
    """Looks at the arguments of the events in the mask `among`."""
    is_used = np.zeros(len(trace.args), bool)
    is_used[trace.events.args[among]] = True
    codes = rows_where(is_used)
    halves = pc.split_pattern(trace.args.take(codes), f'"{key}"', max_splits=1)
    has_key = pc.list_value_length(halves).to_numpy() == 2
    codes, halves = codes[has_key], halves.filter(has_key)
    heads, tails = pc.list_element(halves, 0), pc.list_element(halves, 1)
    found = pc.extract_regex(pc.utf8_slice_codeunits(tails, 0, 32), r"^\s*:\s*(?P<value>\d{1,18})[\s,}]")
    is_integer = found.is_valid().to_numpy(zero_copy_only=False)
    return Split(
        codes[is_integer],
        concatenate(heads.filter(is_integer), f'"{key}":'),
        found.filter(is_integer).field("value").cast(pa.int64()).to_numpy(),
        pc.ascii_ltrim(tails.filter(is_integer), ": \t\r\n0123456789"),
    )


def shift_integer(trace: Trace, key: str, among: Column, offset: int) -> int:
    """Add to the key's value, where that is not 0, which means none. Returns the largest result."""
    split = split_at(trace, key, among)
    values = np.where(split.values, split.values + offset, 0)
    if offset:
        new_codes = np.arange(len(trace.args), dtype=np.int32)
        new_codes[split.codes] = len(trace.args) + np.arange(len(values))
        trace.args = pa.concat_arrays([trace.args, concatenate(split.before, as_text(values), split.after)])
        trace.events.args = new_codes[trace.events.args]
    return int(values.max(initial=offset))
