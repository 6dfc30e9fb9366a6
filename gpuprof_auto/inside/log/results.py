"""What came of the steps that verify drafts. An engine may learn that a few steps later, on any thread."""

from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

from gpuprof_auto.inside import core
from gpuprof_auto.inside.core.conditions import HAS_DRAFTS
from gpuprof_auto.rundir.step_log import RESULT, RESULTS, UNKNOWN_COUNT

_MOST_AWAITED = 64  # some ranks never see a result


class Results:
    def __init__(self) -> None:
        self._awaited: dict[Hashable, tuple[core.Step, int]] = {}
        self._ids: deque[Hashable] = deque()
        core.set_condition(HAS_DRAFTS, False)

    def expect(self, step: core.Step, description: Mapping[str, Any]) -> None:
        if len(self._ids) == _MOST_AWAITED:
            self._awaited.pop(self._ids.popleft(), None)
        self._awaited[description.get("id")] = step, _count(description["drafted"])
        core.set_condition(HAS_DRAFTS, True)
        self._ids.append(description.get("id"))

    def log(self, result: Mapping[str, Any]) -> None:
        if (awaited := self._awaited.pop(result.get("id"), None)) is not None:
            step, drafted = awaited
            core.log_record(RESULTS, RESULT.pack(_count(result["produced"]), drafted, step.start_ns))


def _count(tokens: object) -> int:
    if type(tokens) is not int or not 0 <= tokens < UNKNOWN_COUNT:  # int(tensor) would sync
        raise TypeError("drafted and produced must be plain int")
    return tokens
