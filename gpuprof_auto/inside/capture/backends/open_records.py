"""Leaving no record of torch's open when a piece stops. Ending it later would write to freed memory."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans.annotations import annotations
from gpuprof_auto.inside.wrapping.patches import add_scopes
from gpuprof_auto.inside.wrapping.scope import Scope


class OpenRecords:
    def __init__(self, journal: Journal) -> None:
        self._guard = Guard(journal, "tracking torch's open records")
        # The program's own `record_function`s. SGLang's pipeline loop holds one open around each batch.
        self._program_spans: weakref.WeakSet[Any] = weakref.WeakSet()
        self._patches = ExitStack()

    @contextmanager
    def tracked(self) -> Iterator[None]:
        """Start the profiler in this block. If that works, tracking goes on until `close`."""
        annotations.close_all()
        with ExitStack() as patches:
            tracking = Scope(self._guard, self._program_spans.add)
            patches.callback(add_scopes(torch_api.profiler.record_function, "__enter__", tracking).undo)
            if torch_api.distributed_rank() is not None:
                unrecorded = Scope(self._guard, _stop_recording_a_cpu_send, torch_api.set_thread_recording)
                patches.callback(
                    add_scopes(torch_api.torch.distributed.ProcessGroup, "send", unrecorded).undo
                )
            yield
            self._patches = patches.pop_all()

    def close(self) -> None:
        self.forget()
        annotations.close_all()
        for span in list(self._program_spans):
            if span.record is not None:
                torch_api.end_record_function(span)

    def forget(self) -> None:
        self._patches.close()


def _stop_recording_a_cpu_send(group: Any, tensors: Any = None, /, *args: Any, **kwargs: Any) -> bool | None:
    """Gloo ends a send's record in `wait()`. A pipeline may call that after we have freed the record."""
    if not (isinstance(tensors, list) and tensors and getattr(tensors[0], "is_cpu", False)):
        return None
    torch_api.set_thread_recording(False)
    return True
