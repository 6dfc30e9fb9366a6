"""The events of requests, and the scheduler's load."""

from collections.abc import Iterable, Mapping
from time import monotonic_ns
from typing import Any

from gpuprof_auto.inside import core
from gpuprof_auto.inside.core.conditions import LOAD_IS_DUE
from gpuprof_auto.rundir.requests import ARRIVED, EVENTS, HELD_BY, QUEUED, key_of, shown_id
from gpuprof_auto.rundir.step_log import (
    ID_PART_BYTES,
    LOAD,
    LOADS,
    REQUEST_EVENT,
    REQUEST_EVENTS,
    REQUEST_ID,
    REQUEST_IDS,
    UNKNOWN_COUNT,
)

_CODES = {event: code for code, event in enumerate(EVENTS)}
_LOAD_EVERY_NS = 500_000_000


class Requests:
    """The load is read once a request has moved, and otherwise twice a second: a plain step pays nothing."""

    def __init__(self) -> None:
        self._load: tuple[object, ...] = ()
        self._load_ns = 0
        self._has_watcher = self._have_moved = False
        core.set_condition(LOAD_IS_DUE, True)

    def log(self, events: Iterable[Mapping[str, Any]]) -> None:
        now_ns = monotonic_ns()
        for event in events:
            if (code := _CODES.get(event["event"])) is None:
                raise ValueError(f"a request's event must be one of {', '.join(EVENTS)}")
            key, time_ns = key_of(event["id"]), event.get("time_ns") or now_ns
            if code in (ARRIVED, QUEUED):
                _log_id(key, shown_id(event.get("name") or event["id"]).encode(), time_ns)
            sizes = event.get("prompt_tokens"), event.get("cached_tokens"), event.get("output_tokens")
            core.log_record(REQUEST_EVENTS, REQUEST_EVENT.pack(key, code, *map(_count, sizes), time_ns))
            self._have_moved = True
        if self._have_moved:
            core.set_condition(LOAD_IS_DUE, True)

    def mark_load_due(self) -> None:
        """The watcher does. A process without one reads its load at every chance."""
        self._has_watcher = True
        core.set_condition(LOAD_IS_DUE, True)

    def log_load(self, load: Mapping[str, Any] | None) -> None:
        core.set_condition(LOAD_IS_DUE, not self._has_watcher)
        now_ns = monotonic_ns()
        is_due = self._has_watcher or self._have_moved or now_ns - self._load_ns >= _LOAD_EVERY_NS
        if load is None or not is_due:
            return
        cache_use = -1.0 if load.get("cache_use") is None else load["cache_use"]
        if type(cache_use) not in (int, float):
            raise TypeError("cache_use must be a plain number")
        counts = (_count(load.get(name)) for name in ("running", "waiting", "most_running"))
        values = (*counts, HELD_BY.index(load.get("held_by")), cache_use)
        if values != self._load:
            core.log_record(LOADS, LOAD.pack(*values, now_ns))
        self._load, self._load_ns, self._have_moved = values, now_ns, False


def _log_id(key: bytes, text: bytes, time_ns: int) -> None:
    core.log_record(REQUEST_IDS, REQUEST_ID.pack(key, text, time_ns))
    if len(text) > ID_PART_BYTES:
        _log_id(key, text[ID_PART_BYTES:], time_ns + 1)


def _count(value: object) -> int:
    if value is None:
        return UNKNOWN_COUNT
    if type(value) is not int:  # int(tensor) would sync
        raise TypeError("counts of tokens and requests must be plain int")
    return value
