"""The private names of torch's profiler and compiler, bound once the program itself has imported torch."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, TypeVar

import wrapt

from gpuprof_auto.inside import core
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.settings.probe_table import Location

T = TypeVar("T")

torch: Any = None

# Hot paths read these through the module. Until torch arrives, they say that nothing is going on:
# `bool()` is False, and has no frame that Dynamo could trace or the recursion limit count.
profiler: Any = SimpleNamespace(_is_profiler_enabled=False)  # true on all threads, unlike the C flag
is_dynamo_tracing: Callable[[], bool] = bool  # ask first: Dynamo would guard on whatever is read before
dynamo_frame_hook: Callable[[], object] = bool  # set inside a compiled call, between its graphs too
enter_record: Callable[[str], object]
exit_record: Callable[[object], None]


def _bind(module: Any) -> None:
    global torch, profiler, is_dynamo_tracing, dynamo_frame_hook, enter_record, exit_record
    # The same events as record_function, at a fifth of its cost. Ending one twice is harmless.
    enter_record = module._C._autograd._record_function_with_args_enter
    exit_record = module._C._autograd._record_function_with_args_exit
    is_dynamo_tracing = module.compiler.is_dynamo_compiling
    dynamo_frame_hook = _frame_hook_getter(module._C._dynamo.eval_frame)
    torch, profiler = module, module.autograd.profiler
    core.watch_torch(vars(profiler), dynamo_frame_hook)


def _frame_hook_getter(eval_frame: Any) -> Any:
    if hasattr(eval_frame, "get_eval_frame_callback"):
        return eval_frame.get_eval_frame_callback

    def swap_out_and_back() -> object:  # torch 2.5 has only the setter
        eval_frame.set_eval_frame(hook := eval_frame.set_eval_frame(None))
        return hook

    eval_frame.skip_code(swap_out_and_back.__code__)
    return swap_out_and_back


def when_imported(module_name: str, hook: Callable[[Any], None], guard: Guard) -> None:
    """An error in a bare wrapt hook would fail the program's own import."""
    wrapt.register_post_import_hook(functools.partial(guard.call, hook), module_name)


def keep_dynamo_out_of(code: CodeType, with_callees: bool = False) -> None:
    """After a graph break Dynamo would compile our wrapper as a frame of its own, once per callee."""

    def skip(module: Any) -> None:
        if with_callees and hasattr(module, "FrameAction"):
            module.set_code_exec_strategy(code, module.FrameExecStrategy(*[module.FrameAction.SKIP] * 2))
        else:
            module.skip_code(code)

    when_imported("torch._dynamo.eval_frame", skip, Guard(Journal(), "torch.compile support"))


def call_outside_dynamo(function: Callable[..., T], *args: Any) -> T:
    """For ours that may run between two graphs and call anything. Torch 2.5 cannot skip a frame's callees."""
    if not dynamo_frame_hook():
        return function(*args)
    set_hook = torch._C._dynamo.eval_frame.set_eval_frame
    hook = set_hook(None)
    try:
        return function(*args)
    finally:
        set_hook(hook)


keep_dynamo_out_of(call_outside_dynamo.__code__)


def forwards_called_from_c() -> set[int]:
    """The ids of the autograd Functions' code. Since torch 2.14, no frame of `apply` shows that one runs."""
    if torch is None or inspect.ismethod(torch.autograd.Function.apply):
        return set()
    classes = [torch.autograd.Function]
    for known in classes:
        classes += known.__subclasses__()
    forwards = (inspect.unwrap(known.forward) for known in classes)
    return {id(forward.__code__) for forward in forwards if inspect.isfunction(forward)}


def is_compiling_or_in_backward() -> bool:
    return bool(torch.compiler.is_compiling() or torch._C._current_graph_task_id() != -1)


def is_cuda_memory_history_on() -> bool:
    return bool(getattr(torch._C, "_cuda_isHistoryEnabled", lambda: False)())


def set_profiler_flag(enabled: bool) -> None:
    profiler._is_profiler_enabled = enabled


def set_thread_recording(enabled: bool) -> None:
    torch.autograd._enable_record_function(enabled)


def end_record_function(span: Any) -> None:
    """End a `record_function` now; its own exit then does nothing."""
    with torch._C.DisableTorchFunctionSubclass():
        torch.ops.profiler._record_function_exit._RecordFunction(span.record)


def disown_profiler() -> None:
    """In a forked child, silence the parent's profiler without touching its threads or devices."""
    set_thread_recording(False)
    set_profiler_flag(False)


COMPILE_FRAME = Location("torch._dynamo.convert_frame", "_compile")
COMPILE_BEGINS = Location("torch._dynamo.eval_frame", "OptimizeContext.__init__")
COMPILED_FROM = "_torchdynamo_orig_callable"  # an attribute of what torch.compile returns
MODULE_CALL_NAME = "_wrapped_call_impl"  # the function behind Module.__call__
OPERATOR_CALLERS = ("torch/autograd/function.py", "torch/_ops.py")  # whose operators may call Python back

# What every profiler built on torch.autograd.profiler calls as it comes and goes.
PROFILER_ARRIVES = ("_prepare_profiler", "_run_on_profiler_start")
PROFILER_LEAVES = "_run_on_profiler_stop"


@dataclass(frozen=True)
class ProfilerOptions:
    cpu: bool
    device: str | None
    operators: bool
    with_stack: bool
    record_shapes: bool


class LowLevelProfiler:
    """Kineto without torch.profiler, which imports Inductor to start and cannot leave operators out."""

    def __init__(self, options: ProfilerOptions) -> None:
        template = profiler.profile(
            use_kineto=True,
            use_cpu=options.cpu,
            use_device=options.device,
            with_stack=options.with_stack,
            record_shapes=options.record_shapes,
        )
        self._config, self._activities = template.config(), template.kineto_activities
        self._scopes = set() if options.operators else {torch._C._profiler.RecordScope.USER_SCOPE}

    def start(self) -> None:
        torch.autograd._prepare_profiler(self._config, self._activities)
        torch.autograd._enable_profiler(self._config, self._activities, self._scopes)
        set_profiler_flag(True)

    def stop(self, path: Path | None) -> None:
        set_profiler_flag(False)
        result = torch.autograd._disable_profiler()
        if path is not None:
            result.save(str(path))

    def clear_after_takeover(self) -> None:
        """Another thread's profiler cancelled our Kineto session, and stopping without one segfaults."""
        torch.autograd._prepare_profiler(self._config, self._activities)
        self.stop(None)


class PublicProfiler:
    """The slower way, for a torch that lacks the names above. It always records operators."""

    def __init__(self, options: ProfilerOptions) -> None:
        names = (["CPU"] if options.cpu else []) + ([options.device.upper()] if options.device else [])
        self._profile = torch.profiler.profile(
            activities=[getattr(torch.profiler.ProfilerActivity, name) for name in names],
            with_stack=options.with_stack,
            record_shapes=options.record_shapes,
        )

    def start(self) -> None:
        self._profile.start()

    def stop(self, path: Path | None) -> None:
        self._profile.stop()
        if path is not None:
            self._profile.export_chrome_trace(str(path))

    def clear_after_takeover(self) -> None:
        set_thread_recording(False)


def new_profiler(options: ProfilerOptions) -> LowLevelProfiler | PublicProfiler:
    if all(hasattr(torch.autograd, f"_{verb}_profiler") for verb in ("prepare", "enable", "disable")):
        with suppress(AttributeError, TypeError):
            return LowLevelProfiler(options)
    return PublicProfiler(options)


def distributed_rank() -> tuple[int, int] | None:
    """Rank and world size, if the program has set up torch.distributed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


when_imported("torch", _bind, Guard(Journal(), "support for this torch"))
