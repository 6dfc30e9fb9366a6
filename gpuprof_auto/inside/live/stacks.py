"""What a thread's Python stack tells. Names only: a line of source may hold a secret."""

import dis
import functools
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType

from gpuprof_auto.inside.log import waits
from gpuprof_auto.rundir.tally import UNNAMED_COLLECTIVE

_DEEPEST = 40
_NEAREST = 6  # frames in which to look for the call that waits
_HIDDEN_FILES = (str(Path(__file__).parents[1]), "<gpuprof", "<frozen importlib")
_COLLECTIVE = re.compile(r"all_?(reduce|gather|to_all)|reduce|gather|scatter|broadcast|barrier|send|recv")
_WAITS_FOR_GPU = {"synchronize", "item", "tolist", "cpu"}
_BLOCKS = {"sleep", "acquire", "read", "readline", "write", "recv_into", "select", "poll", "connect", "flock"}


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
    is_our_wait = (
        frame is not None and frame.f_code.co_name == "wait" and frame.f_code.co_filename == waits.__file__
    )
    return UNNAMED_COLLECTIVE if is_our_wait else None


def waits_for_gpu(frame: FrameType | None) -> bool:
    is_in_sync = any("synchronize" in one.f_code.co_name for one in islice(_frames(frame), _NEAREST))
    return is_in_sync or _calls_any(frame, _WAITS_FOR_GPU)


def is_blocked(frame: FrameType | None) -> bool:
    return _calls_any(frame, _BLOCKS)


def _calls_any(frame: FrameType | None, methods: set[str]) -> bool:
    """A built-in method has no frame, but the line that calls it names it."""
    innermost = next(_frames(frame), None)
    return innermost is not None and not methods.isdisjoint(_names_on(innermost.f_code, innermost.f_lineno))


@functools.lru_cache(maxsize=64)
def _names_on(code: CodeType, line: int) -> list[str]:
    stretches = [range(start, end) for start, end, its_line in code.co_lines() if its_line == line]
    return [
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opcode in dis.hasname and any(instruction.offset in own for own in stretches)
    ]


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_HIDDEN_FILES):
            yield frame
        frame = frame.f_back
