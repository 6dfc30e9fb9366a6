"""Leaving no record of torch's open when a piece stops. Ending it later would write to freed memory."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.patches import Patch
from gpuprof_auto.inside.spans import records
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope, wrap_call


class OpenRecords:
    def __init__(self) -> None:
        self._program_spans = _ProgramSpans()
        self._patches = ExitStack()

    @contextmanager
    def tracked(self) -> Iterator[None]:
        """Start the profiler in this block. If that works, tracking goes on until `close`."""
        records.close_all()
        with ExitStack() as patches:
            _scope_method(patches, torch_api.profiler.record_function, "__enter__", self._program_spans)
            if torch_api.distributed_rank() is not None:
                _scope_method(patches, torch_api.torch.distributed.ProcessGroup, "send", _UnrecordedCpuSend())
            yield
            self._patches = patches.pop_all()

    def close(self) -> None:
        self.forget()
        records.close_all()
        self._program_spans.close_all()

    def forget(self) -> None:
        self._patches.close()


def _scope_method(patches: ExitStack, owner: type, name: str, scope: Scope) -> None:
    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        return wrap_call(method, scope)

    patches.callback(Patch(owner, name, decorate).undo)


class _ProgramSpans(Scope):
    """The program's own `record_function`s. SGLang's pipeline loop holds one open around each batch."""

    def __init__(self) -> None:
        self._entered: weakref.WeakSet[Any] = weakref.WeakSet()

    def enter(self, args: Args, kwargs: Kwargs) -> None:
        self._entered.add(args[0])

    def close_all(self) -> None:
        for span in list(self._entered):
            if span.record is not None:
                torch_api.end_record_function(span)


class _UnrecordedCpuSend(Scope):
    """Gloo ends a send's record in `wait()`. A pipeline may call that after we have freed the record."""

    def enter(self, args: Args, kwargs: Kwargs) -> bool | None:
        tensors = args[1] if len(args) > 1 else None
        if not (isinstance(tensors, list) and tensors and getattr(tensors[0], "is_cpu", False)):
            return None
        torch_api.set_thread_recording(False)
        return True

    def exit(self, entered: bool) -> None:
        torch_api.set_thread_recording(True)
