"""Our `record_function` annotations, tracked so that none stays open into the next capture.

One that is opened under one profiler and closed under the next writes to freed memory.
"""

from collections.abc import Callable

from gpuprof_auto.inside import torch_api

_open: dict[int, object] = {}
_until_alarm = -1
_alarm: Callable[[], object] = bool


def open_record(name: str) -> object:
    count_span()
    handle = torch_api.enter_record(name)
    _open[id(handle)] = handle
    return handle


def close_record(handle: object) -> None:
    _open.pop(id(handle), None)
    torch_api.exit_record(handle)


def close_all() -> None:
    for handle in reversed(list(_open.values())):
        close_record(handle)


def count_span() -> None:
    global _until_alarm
    _until_alarm -= 1
    if not _until_alarm:
        _alarm()


def set_alarm(spans: int, alarm: Callable[[], object]) -> None:
    """Call `alarm` once that many more spans have been recorded."""
    global _until_alarm, _alarm
    _until_alarm, _alarm = spans, alarm


def clear_alarm() -> None:
    set_alarm(-1, bool)


def kineto_safe(name: str) -> str:
    """Kineto writes quotes unescaped, and the word "unknown" for any name beyond printable ASCII."""
    if name.isascii() and name.isprintable() and '"' not in name:
        return name
    return "".join(c if " " <= c <= "~" else f"&#{ord(c)};" for c in name.replace('"', "'"))
