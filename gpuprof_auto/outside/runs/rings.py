"""Finding a time in one ring of a step log, without reading the rest."""

import os
from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import BinaryIO

import numpy as np

from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.rundir.step_log import PAGE, Region

LATEST_NS = 2**61  # a later time is damage


class Ring:
    """Its pages, oldest first. A page's time is its latest record's, since a long span is logged late."""

    def __init__(self, file: BinaryIO, region: Region, record: np.dtype, is_trimmed: bool) -> None:
        self._file, self.record = file, record
        self._has_wrapped = region.has_wrapped and not is_trimmed
        file_bytes = os.fstat(file.fileno()).st_size
        self._offset = min(region.offset, file_bytes)
        self._bytes = min(region.used, region.size, file_bytes - self._offset)
        self._bytes -= self._bytes % record.itemsize
        self._per_page = max(PAGE // record.itemsize, 1)
        self._page_bytes = self._per_page * record.itemsize
        self.pages = -(-self._bytes // self._page_bytes)

    @property
    def latest_ns(self) -> int:
        return self._time_of(self.pages - 1) if self.pages else 0

    def pages_of(self, since_ns: int, until_ns: int) -> range:
        every = range(self.pages)
        first = bisect_left(every, max(since_ns, 1), key=self._time_of)  # unused pages have the time 0
        return every[first : bisect_right(every, max(until_ns, 0), key=self._time_of) + 1]

    def time_before(self, records: int, until_ns: int) -> int:
        """From when on it has about so many records up to `until_ns`. 0 if it has no more than that."""
        page = self.pages_of(0, until_ns).stop - 2 - records // self._per_page
        return self._time_of(page) if page >= 0 else 0

    def has_records_before(self, page: int) -> bool:
        return page > 0 and self._time_of(page - 1) > 0

    def read(self, pages: range) -> Column:
        if len(pages) == self.pages:
            return self._read(0, self.pages)
        # The page that is being written holds the newest records, and the oldest.
        latest = self._read(self._place_of(self.pages - 1), 1)
        is_old = latest["start_ns"] <= self._time_of(0)
        is_old &= self._has_wrapped or self._oldest < self.pages  # format 1 does not say
        others = range(pages.start, min(pages.stop, self.pages - 1))
        first = self._place_of(others.start)
        parts = [
            latest[is_old & (pages.start == 0)],
            self._read(first, len(others)),
            self._read(0, max(first + len(others) - self.pages, 0)),
            latest[~is_old & (pages.stop == self.pages)],
        ]
        return np.frombuffer(b"".join(part.data for part in parts), self.record)

    @cached_property
    def _oldest(self) -> int:
        first_ns = self._time_in_place(0)
        return bisect_left(range(self.pages), True, 1, key=lambda at: self._time_in_place(at) < first_ns)

    def _time_of(self, page: int) -> int:
        return self._time_in_place(self._place_of(page))

    def _place_of(self, page: int) -> int:
        return (page + self._oldest) % self.pages

    def _time_in_place(self, place: int) -> int:
        start_ns = self._read(place, 1)["start_ns"].tolist()
        latest_ns: int = max(start_ns, default=0)
        return latest_ns if latest_ns < LATEST_NS else max(ns if ns < LATEST_NS else 0 for ns in start_ns)

    def _read(self, place: int, pages: int) -> Column:
        start = place * self._page_bytes
        size = min(pages * self._page_bytes, self._bytes - start)
        self._file.seek(self._offset + start)
        content = self._file.read(size)
        return np.frombuffer(content, self.record, len(content) // self.record.itemsize)
