"""What a thread's Python stack tells. Names only: a line of source may hold a secret."""

import dis
import functools
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType

_DEEPEST = 40
_NEAREST = 6  # frames in which to look for the call that waits
_HIDDEN_FILES = (str(Path(__file__).parents[1]), "<gpuprof", "<frozen importlib")
_COLLECTIVE = re.compile(r"all_?(reduce|gather|to_all)|reduce|gather|scatter|broadcast|barrier|send|recv")
_WAITS_FOR_GPU = {"synchronize", "item", "tolist", "cpu"}


def describe(frame: FrameType | None) -> str:
    """Innermost first."""
    return "\n".join(
        f"{'/'.join(one.f_code.co_filename.split('/')[-3:])}:{one.f_lineno} {one.f_code.co_name}"
        for one in islice(_frames(frame), _DEEPEST)
    )


def collective_in(frame: FrameType | None) -> str | None:
    """The innermost function of torch's or an engine's `distributed` package that is named like one."""
    for one in islice(_frames(frame), _NEAREST):
        if "distributed" in one.f_code.co_filename and _COLLECTIVE.search(one.f_code.co_name):
            return one.f_code.co_name
    return None


def waits_for_gpu(frame: FrameType | None) -> bool:
    frames = list(islice(_frames(frame), _NEAREST))
    return bool(frames) and (
        any("synchronize" in one.f_code.co_name for one in frames)
        or _line_waits_for_gpu(frames[0].f_code, frames[0].f_lineno)
    )


@functools.lru_cache(maxsize=64)
def _line_waits_for_gpu(code: CodeType, line: int) -> bool:
    """A tensor's methods have no frames, but the line that calls one names it."""
    stretches = [range(start, end) for start, end, its_line in code.co_lines() if its_line == line]
    return any(
        instruction.opname in ("LOAD_METHOD", "LOAD_ATTR")
        and instruction.argval in _WAITS_FOR_GPU
        and any(instruction.offset in stretch for stretch in stretches)
        for instruction in dis.get_instructions(code)
    )


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_HIDDEN_FILES):
            yield frame
        frame = frame.f_back
