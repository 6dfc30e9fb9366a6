"""A step in flight, and its record in the log."""

import struct
import time
from typing import Any

from gpuprof_auto.inside.log import rings
from gpuprof_auto.inside.steps.step import Step
from gpuprof_auto.rundir.step_log import STACK, STEP, STEP_FIELDS, UNKNOWN_COUNT, UNKNOWN_NS
from gpuprof_auto.settings.windows import STAGES

_STAGE_CODES = {stage: code for code, stage in enumerate(STAGES)}
_WORD, _HALF_WORD = struct.Struct("<q"), struct.Struct("<H")


def _offset_of(field: str) -> int:
    return struct.calcsize("<" + "".join(list(STEP_FIELDS.values())[: list(STEP_FIELDS).index(field)]))


_CPU, _DEVICE, _NUMBER, _REPLAYS = map(_offset_of, ("cpu_ns", "device_ns", "number", "graph_replays"))


class RunningStep:
    """Written as it begins. Then only single fields change, its end last, so that a kill tears nothing."""

    def __init__(self, step: Step, number: int, is_captured: bool, expected_ns: int) -> None:
        self.step, self.number, self.is_captured, self.expected_ns = step, number, is_captured, expected_ns
        self.device_marks: list[Any] = []
        self.graph_replays = self.end_ns = self._slot = 0
        self.thread = rings.this_thread()
        is_logged = rings.is_open()
        self._cpu_ns = time.thread_time_ns()
        self.start_ns = rings.now_ns()
        if is_logged:
            rings.spans_are_busy()
            self._slot = next(rings.step_slots)
            STEP.pack_into(
                rings.memory,
                self._slot,
                *(0, 0, UNKNOWN_NS, number),
                UNKNOWN_COUNT
                if step.batch_size is None or step.batch_size > UNKNOWN_COUNT
                else step.batch_size,
                UNKNOWN_COUNT if step.tokens is None or step.tokens > UNKNOWN_COUNT else step.tokens,
                UNKNOWN_COUNT if step.context is None or step.context > UNKNOWN_COUNT else step.context,
                *(_STAGE_CODES[step.stage], is_captured, 0, self.thread, self.start_ns),
            )

    def stop_clocks(self) -> None:
        self.end_ns = rings.now_ns()
        if self._is_in_log():
            _WORD.pack_into(rings.memory, self._slot + _CPU, time.thread_time_ns() - self._cpu_ns)

    def close(self) -> None:
        if self._is_in_log():
            if self.graph_replays:
                _HALF_WORD.pack_into(rings.memory, self._slot + _REPLAYS, min(self.graph_replays, 0xFFFF))
            rings.memory[self._slot : self._slot + _WORD.size] = _WORD.pack(self.end_ns)
            rings.spans_may_be_idle()

    def set_device_time(self, device_ns: int) -> None:
        if self._is_in_log():
            _WORD.pack_into(rings.memory, self._slot + _DEVICE, device_ns)

    def add_stack(self, text: str) -> None:
        if self._is_in_log():
            STACK.pack_into(
                rings.memory,
                next(rings.stack_slots),
                self.number,
                text.encode(errors="replace"),
                rings.now_ns(),
            )

    def _is_in_log(self) -> bool:
        """Not after a fork, or once the ring has come round."""
        if not self._slot or rings.span_slots is None:
            return False
        return bool(_WORD.unpack_from(rings.memory, self._slot + _NUMBER)[0] == self.number)
