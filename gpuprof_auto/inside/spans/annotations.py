"""Our `record_function` annotations, tracked so that none stays open into the next capture.

One that is opened under one profiler and closed under the next writes to freed memory.
"""

from collections.abc import Callable

from gpuprof_auto.inside import torch_api


class Annotations:
    """There is one, as there is one torch profiler to a process."""

    def __init__(self) -> None:
        self._open: dict[int, object] = {}
        self.clear_alarm()

    def open(self, name: str) -> object:
        self.count_span()
        handle = torch_api.enter_record(name)
        self._open[id(handle)] = handle
        return handle

    def close(self, handle: object) -> None:
        self._open.pop(id(handle), None)
        torch_api.exit_record(handle)

    def close_all(self) -> None:
        for handle in reversed(list(self._open.values())):
            self.close(handle)

    def count_span(self) -> None:
        self._until_alarm -= 1
        if not self._until_alarm:
            self._alarm()

    def set_alarm(self, spans: int, alarm: Callable[[], object]) -> None:
        """Call `alarm` once that many more spans have been recorded."""
        self._until_alarm, self._alarm = spans, alarm

    def clear_alarm(self) -> None:
        self.set_alarm(-1, lambda: None)


annotations = Annotations()


def kineto_safe(name: str) -> str:
    """Kineto writes quotes unescaped, and the word "unknown" for any name beyond printable ASCII."""
    if name.isascii() and name.isprintable() and '"' not in name:
        return name
    return "".join(c if " " <= c <= "~" else f"&#{ord(c)};" for c in name.replace('"', "'"))
