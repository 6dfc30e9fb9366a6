"""One piece recorded by torch's profiler, with nothing of it left open when it stops."""

import ctypes
import errno
import functools
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.patches import Patch
from gpuprof_auto.inside.spans import records
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope, wrap_call
from gpuprof_auto.settings.options import Settings


class TorchRecording:
    """Start and stop it on one thread: torch records only that one, and segfaults if another stops it."""

    def __init__(self, settings: Settings) -> None:
        if torch_api.torch is None:
            raise RuntimeError("the program has not imported torch, whose profiler makes the captures")
        cpu = "CPU" in settings.activities
        device = torch_api.accelerator() if "GPU" in settings.activities else None
        if not cpu and not device:
            raise RuntimeError("only GPU activity was asked for, and this process uses no GPU")
        self.activities = ("CPU",) * cpu + ("GPU",) * bool(device)
        self._profiler = torch_api.new_profiler(
            torch_api.ProfilerOptions(
                cpu, device, not settings.light, settings.with_stack, settings.record_shapes
            )
        )
        self._program_spans = _ProgramSpans()
        self._patches = ExitStack()

    def start(self) -> None:
        torch_api.synchronize()  # so that the piece holds its own kernels and no earlier ones
        records.close_all()
        _let_forked_children_exit()
        with ExitStack() as patches:
            _scope_method(patches, torch_api.profiler.record_function, "__enter__", self._program_spans)
            if torch_api.distributed_rank() is not None:
                _scope_method(patches, torch_api.torch.distributed.ProcessGroup, "send", _UnrecordedCpuSend())
            self._profiler.start()
            self._patches = patches.pop_all()

    def stop(self, path: Path | None) -> None:
        """Write the piece uncompressed to `path`, or drop it."""
        try:
            self._close_spans()
            torch_api.synchronize()
        finally:
            self._profiler.stop(path)
        if path is not None and not path.exists():  # Kineto only logs its failure
            raise OSError(errno.EIO, f"torch could not write {path}")

    def clear_after_takeover(self) -> None:
        self._close_spans()
        self._profiler.clear_after_takeover()

    def disown(self) -> None:
        self._patches.close()
        torch_api.disown_profiler()

    def _close_spans(self) -> None:
        self._patches.close()
        records.close_all()
        self._program_spans.close_all()


@functools.cache
def _let_forked_children_exit() -> None:
    """Once Kineto has run, its C++ destructor waits for a thread that a forked child does not have.

    So there `exit` flushes C's streams and ends before the inherited destructors. Python's own exit
    hooks have run by then.
    """
    libc = ctypes.CDLL(None)
    on_exit, at_exit = libc.on_exit, libc["__cxa_atexit"]

    def skip_destructors() -> None:
        on_exit(libc._exit, None)  # called with the exit status; the last registered runs first
        at_exit(libc.fflush, None, None)

    os.register_at_fork(after_in_child=skip_destructors)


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
