"""Operators that a step runs inside, as under `checkpoint`.

We cannot end their records. One that a piece opened writes to freed memory if it ends under the next piece.
"""

import inspect
from types import FrameType

from gpuprof_auto.inside import torch_api


class EnclosingOperators:
    def __init__(self) -> None:
        self._unrecorded: set[FrameType] | None = None  # open since before this piece; None between pieces
        self._recorded: set[FrameType] = set()

    def piece_starts(self) -> None:
        self._unrecorded = _open_operators()

    def piece_stops(self, another_may_follow: bool) -> None:
        """A frame keeps its tensors alive, so none is held without need."""
        self._recorded = _open_operators() - (self._unrecorded or set()) if another_may_follow else set()
        self._unrecorded = None

    def forbid_a_new_piece(self) -> bool:
        if self._unrecorded is not None:
            return bool(_open_operators() - self._unrecorded)
        if self._recorded:
            self._recorded &= _open_operators()
        return bool(self._recorded)


def _open_operators() -> set[FrameType]:
    found, frame, forwards = set(), inspect.currentframe(), torch_api.forwards_called_from_c()
    while frame is not None:
        if id(frame.f_code) in forwards or frame.f_code.co_filename.endswith(torch_api.OPERATOR_CALLERS):
            found.add(frame)
        frame = frame.f_back
    return found
