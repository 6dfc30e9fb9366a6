"""This process's step log file, and the writing of spans into it.

Hot paths read the globals directly. Taking a slot is one call of a C iterator, so threads need no lock.
"""

import mmap
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat

from gpuprof_auto.inside.guard import warn
from gpuprof_auto.inside.journal import journal
from gpuprof_auto.rundir.step_log import SPAN, STACK, STEP, Header, Region, share_out

_OTHER_NAMES = "(too many names)"
_MOST_NAMES = 4096
_SPANS_BETWEEN_STEPS = 1000  # more than this, and the loop is spinning

OpenRecord = tuple[int, int, int]  # its slot, name and start

pack_span = SPAN.pack_into
now_ns = time.monotonic_ns
this_thread = threading.get_ident

is_wanted = False
is_pending = False  # wanted, and not yet created
memory: mmap.mmap
words: memoryview  # the same, as int64
busy_slots: Iterator[int]
span_slots: Iterator[int] | None = None
step_slots: Iterator[int]
pause_slots: Iterator[int]
stack_slots: Iterator[int]
on_creation: list[Callable[[], None]] = []

_size = 0
_header: Header
_idle_slots: Iterator[int]
_codes = {_OTHER_NAMES: 0}
_names_end = 0
_is_creating = False
_lock = threading.RLock()


def configure(size: int) -> None:
    """Of 0, switches it off. The file appears when a probe is first reached."""
    global is_wanted, is_pending, span_slots, _size
    is_wanted = is_pending = size > 0 and journal.run is not None
    span_slots, _size = None, size


def is_open() -> bool:
    if is_pending:
        _create()
    return span_slots is not None


def name_code(name: str) -> int:
    if name not in _codes:
        with _lock:
            if len(_codes) >= _MOST_NAMES:
                return 0
            if name not in _codes:
                _codes[name] = len(_codes)
                if span_slots is not None:
                    _write_name(name)
    return _codes[name]


def open_span(name: int) -> OpenRecord | None:
    if is_pending:
        _create()
    return None if span_slots is None else _open(span_slots, name)


def open_pause(name: int) -> OpenRecord | None:
    """A pause alone creates no log."""
    return _open(pause_slots, name) if span_slots is not None else None


def close(record: OpenRecord) -> None:
    """Writes it whole, in case the ring has come round meanwhile."""
    slot, name, start_ns = record
    pack_span(memory, slot, now_ns(), this_thread(), name, start_ns)


def spans_may_be_idle() -> None:
    global span_slots
    span_slots = chain(islice(busy_slots, _SPANS_BETWEEN_STEPS), _idle_slots)


def spans_are_idle() -> None:
    global span_slots
    if span_slots is not None:
        span_slots = _idle_slots


def forget_steps(count: int) -> None:
    global step_slots
    for slot in _header.steps.slots(STEP)[:count]:
        memory[slot : slot + STEP.size] = bytes(STEP.size)
    step_slots = _round_and_round(_header.steps, STEP)


def _open(slots: Iterator[int], name: int) -> OpenRecord:
    slot, start_ns = next(slots), now_ns()
    pack_span(memory, slot, 0, this_thread(), name, start_ns)
    return slot, name, start_ns


def _create() -> None:
    """Other threads wait here. A signal handler that interrupts it goes on without the log."""
    global is_wanted, is_pending, _is_creating
    with _lock:
        if not is_pending or _is_creating:
            return
        _is_creating = True
        try:
            _map_file()
        except (OSError, ValueError) as error:
            is_wanted = False
            reason = f"its {_size >> 20} MiB cannot be reserved: {error}"
            warn("no-step-log", f"the step log is off, since {reason}")
            return
        finally:
            is_pending = _is_creating = False
    for callback in on_creation:
        callback()


def _map_file() -> None:
    global memory, words, _header, _names_end
    global span_slots, step_slots, pause_slots, stack_slots, busy_slots, _idle_slots
    _header = Header(time.time_ns() - now_ns(), threading.main_thread().ident or 0, 0, *share_out(_size))
    path = journal.folder().step_log
    with path.open("w+b", buffering=0) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, _size)  # touching a hole on a full disk is SIGBUS
            file.write(_header.pack())
            memory = mmap.mmap(file.fileno(), _size)
        except OSError:
            path.unlink()
            raise
    words, _names_end = memoryview(memory)[: _size // 8 * 8].cast("q"), _header.names.offset
    for name in _codes:
        _write_name(name)
    step_slots, stack_slots = _round_and_round(_header.steps, STEP), _round_and_round(_header.stacks, STACK)
    pause_slots, _idle_slots = (
        _round_and_round(region, SPAN) for region in (_header.pauses, _header.idle_spans)
    )
    span_slots = busy_slots = _round_and_round(_header.spans, SPAN)


def _write_name(name: str) -> None:
    global _names_end
    line = name.replace("\n", " ").encode(errors="replace")[:250] + b"\n"
    if _names_end + len(line) <= sum(_header.names):
        memory[_names_end : _names_end + len(line)] = line
    _names_end += len(line)


def _round_and_round(region: Region, record: struct.Struct) -> Iterator[int]:
    return chain.from_iterable(repeat(region.slots(record)))


def _leave_to_parent() -> None:
    global memory, words, _lock, _is_creating
    _lock, _is_creating = threading.RLock(), False
    if span_slots is not None:
        memory = mmap.mmap(-1, _size, mmap.MAP_PRIVATE)  # for the spans that were open at the fork
        words = memoryview(memory)[: _size // 8 * 8].cast("q")
    configure(_size)


os.register_at_fork(after_in_child=_leave_to_parent)
