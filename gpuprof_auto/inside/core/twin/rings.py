"""Writing records into the step log. Taking a slot is one call of a C iterator, so threads need no lock."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from operator import length_hint
from time import monotonic_ns as now_ns
from time import process_time_ns

from gpuprof_auto.inside.core.twin.shield import entry_point, shield, shielded
from gpuprof_auto.inside.threads import get_ident, sleep
from gpuprof_auto.rundir.step_log import IDLE_SPANS, PAUSES, RINGS, SPAN, SPANS

_SPANS_BETWEEN_STEPS = 1000  # more than this, and the loop is spinning
_SHORTEST_YOUNG_GC_NS = 100_000  # most young collections are far shorter, and would fill the ring
_OLDEST_GENERATION = 2
_FIRST_GC_NAME, _STOPPED_NAME = 1, 4
_SHORTEST_STOP_NS = 250_000_000

Claim = Callable[[int, int], tuple[memoryview, int, int] | None]
OpenSpan = tuple[memoryview, int, int, int]  # its log, slot, name and start

pack_span = SPAN.pack_into

claim: Claim | None = None
memory = memoryview(b"")
span_slots: Iterator[int] = iter(())  # the slots of one of the rings, or the first few of them
busy_since_ns = 0  # the latest start or end of a step, or 0
_slots: list[Iterator[int]] = []
_claimed: list[int] = []
_span_ring, _is_between_steps = SPANS, False
_collection: OpenSpan | None = None
_collection_began_ns = 0


def start_log(callback: Claim | None) -> None:
    """Forget any earlier log.

    `callback` gets a ring that has no slot left, and the bytes that it has had so far. It returns the
    log's memory, with the start and end of the ring's next block, or None.
    """
    global claim, memory, _slots, _claimed, _collection
    claim, memory, _collection = callback, memoryview(b""), None
    _slots, _claimed = [iter(()) for _ in RINGS], [0] * len(RINGS)
    set_busy(0, is_between_steps=False)


def take_slot(ring: int, size: int) -> int:
    """Its offset, or 0."""
    global memory
    while not (slot := next(_slots[ring], 0)) and claim is not None:
        claimed, asked_of = _claimed[ring], _claimed
        if (block := shielded(claim, ring, claimed)) is None:
            if asked_of is _claimed:
                break
            continue
        log, start, end = block
        slots = iter(range(start, end, size))
        # Another thread may have had the same block. With no call from here on, none can come between.
        if asked_of is _claimed and claimed == _claimed[ring]:
            memory, _slots[ring], _claimed[ring] = log, slots, claimed + end - start
    return slot


def take_span_slot() -> int:
    """For when `span_slots` has run out."""
    global _span_ring, span_slots
    if _is_between_steps and length_hint(_slots[SPANS]) and isinstance(span_slots, islice):
        _span_ring = IDLE_SPANS
    ring = _span_ring
    slot = take_slot(ring, SPAN.size)
    is_counted = _is_between_steps and ring == SPANS
    span_slots = islice(_slots[ring], _SPANS_BETWEEN_STEPS) if is_counted else _slots[ring]
    return slot


def set_busy(since_ns: int, is_between_steps: bool) -> None:
    global busy_since_ns, span_slots, _span_ring, _is_between_steps
    busy_since_ns, _span_ring, _is_between_steps = since_ns, SPANS, is_between_steps
    span_slots = islice(_slots[SPANS], _SPANS_BETWEEN_STEPS) if is_between_steps else _slots[SPANS]


def log_idleness() -> None:
    """Until the next step, spans go into a ring of their own, where they push nothing else out."""
    global busy_since_ns, span_slots, _span_ring
    busy_since_ns, _span_ring, span_slots = 0, IDLE_SPANS, _slots[IDLE_SPANS]


def open_span(ring: int, name: int, start_ns: int = 0) -> OpenSpan | None:
    if claim is None:
        return None
    slot = next(span_slots, 0) or take_span_slot() if ring == SPANS else take_slot(ring, SPAN.size)
    if not slot:
        return None
    start_ns = start_ns or now_ns()
    pack_span(memory, slot, 0, get_ident(), name, start_ns)
    return memory, slot, name, start_ns


def close_span(span: OpenSpan) -> None:
    """Writes it whole, in case the ring has come round meanwhile."""
    log, slot, name, start_ns = span
    pack_span(log, slot, now_ns(), get_ident(), name, start_ns)


def log_span(ring: int, name: int, start_ns: int) -> None:
    """One that ends now."""
    if span := open_span(ring, name, start_ns):
        close_span(span)


def log_record(ring: int, content: bytes) -> None:
    """A record of any kind. Its last field is its start."""
    if slot := take_slot(ring, len(content)):
        memory[slot : slot + len(content)] = content


@entry_point
def on_gc(phase: str, info: dict[str, int]) -> None:
    """For `gc.callbacks`."""
    global _collection, _collection_began_ns
    shield.depth += 1
    try:
        name = _FIRST_GC_NAME + info["generation"]
        if phase == "start":
            _collection_began_ns = now_ns()
            _collection = open_span(PAUSES, name) if info["generation"] == _OLDEST_GENERATION else None
        elif _collection is not None:
            close_span(_collection)
        elif _collection_began_ns and now_ns() - _collection_began_ns >= _SHORTEST_YOUNG_GC_NS:
            log_span(PAUSES, name, _collection_began_ns)
    except RecursionError:  # the program is at its limit
        pass
    finally:
        shield.depth -= 1
        if not shield.depth:
            [*shield.due]


def wait_for_message_or_overrun(
    path: bytes, known_size: int, overrun_after_ns: int, poll_ns: int, polls: int
) -> tuple[int, int]:
    """Until that file's size changes, or a step or the gap after it has lasted `overrun_after_ns`.

    Returns the polls that are left, and the size. Logs a pause if the whole process stood still meanwhile.
    """
    size = known_size
    while polls and size == known_size:
        due_ns, cpu_ns = now_ns() + poll_ns, process_time_ns()
        sleep(poll_ns / 1e9)
        late_ns = now_ns() - due_ns
        if late_ns >= _SHORTEST_STOP_NS and 2 * (process_time_ns() - cpu_ns) < late_ns:  # else it had no GIL
            log_span(PAUSES, _STOPPED_NAME, due_ns)
        polls, size = polls - 1, 0
        with suppress(OSError):
            size = os.stat(path).st_size  # noqa: PTH116 - pathlib would double this thread's cost
        if busy_since_ns and now_ns() - busy_since_ns >= overrun_after_ns:
            break
    return polls, size


start_log(None)
