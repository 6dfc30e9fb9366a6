"""A step in flight, and its record in the log."""

import struct
from time import thread_time_ns
from typing import Any

from gpuprof_auto.inside.log import rings
from gpuprof_auto.inside.steps.expected import RunningMedian
from gpuprof_auto.inside.steps.step import Step
from gpuprof_auto.rundir.step_log import STACK, STEP, STEP_FIELDS, UNKNOWN_COUNT, UNKNOWN_NS
from gpuprof_auto.settings.windows import STAGES

_STAGE_CODES = {stage: code for code, stage in enumerate(STAGES)}


def _offset_of(field: str) -> int:
    return struct.calcsize("<" + "".join(list(STEP_FIELDS.values())[: list(STEP_FIELDS).index(field)]))


_END, _CPU, _DEVICE, _NUMBER = (_offset_of(name) // 8 for name in ("end_ns", "cpu_ns", "device_ns", "number"))
_REPLAYS = _offset_of("graph_replays")


class RunningStep:
    """Written as it begins. Then only single fields change, its end last, so that a kill tears nothing."""

    graph_replays = end_ns = cpu_ns = _word = 0

    def __init__(
        self, step: Step, number: int, is_captured: bool, follows_idle: bool, expected: RunningMedian
    ) -> None:
        self.step, self.number, self.is_captured, self.expected = step, number, is_captured, expected
        self.device_marks: list[Any] = []
        self.thread = rings.this_thread()
        is_logged = rings.span_slots is not None or rings.is_open()
        self.cpu_start_ns, self.start_ns = thread_time_ns(), rings.now_ns()
        if is_logged:
            rings.span_slots, slot = rings.busy_slots, next(rings.step_slots)
            self._word = slot // 8
            batch_size, tokens, context = step.batch_size, step.tokens, step.context
            # fmt: off
            STEP.pack_into(
                rings.memory, slot, 0, 0, UNKNOWN_NS, number,
                UNKNOWN_COUNT if batch_size is None or batch_size > UNKNOWN_COUNT else batch_size,
                UNKNOWN_COUNT if tokens is None or tokens > UNKNOWN_COUNT else tokens,
                UNKNOWN_COUNT if context is None or context > UNKNOWN_COUNT else context,
                _STAGE_CODES[step.stage], is_captured, follows_idle, 0, self.thread, self.start_ns,
            )
            # fmt: on

    def close(self) -> None:
        if self._is_in_log():
            if self.graph_replays:
                rings.memory[self._word * 8 + _REPLAYS] = min(self.graph_replays, 0xFF)
            rings.words[self._word + _CPU] = self.cpu_ns
            rings.words[self._word + _END] = self.end_ns
            rings.spans_may_be_idle()

    def set_device_time(self, device_ns: int) -> None:
        if self._is_in_log():
            rings.words[self._word + _DEVICE] = device_ns

    def add_stack(self, text: str) -> None:
        if self._is_in_log():
            slot = next(rings.stack_slots)
            STACK.pack_into(rings.memory, slot, self.number, text.encode(errors="replace"), rings.now_ns())

    def _is_in_log(self) -> bool:
        """Not after a fork, or once the ring has come round."""
        return bool(
            self._word and rings.span_slots is not None and rings.words[self._word + _NUMBER] == self.number
        )
