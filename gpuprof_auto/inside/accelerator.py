"""The device that the program uses, through torch's module for it. Asking never starts one."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.rundir.records import DeviceFound


def kind() -> str | None:
    """`cuda`, which is also ROCm, `xpu` or `npu`."""
    torch = torch_api.torch
    if torch is None:
        return None
    # First, because torch_npu can make torch.cuda answer for it.
    if "torch_npu" in sys.modules and hasattr(torch, "npu") and torch.npu.is_initialized():
        return "npu"
    if torch.cuda.is_initialized() and any(map(torch._C._cuda_hasPrimaryContext, _cuda_devices())):
        return "cuda"
    return "xpu" if hasattr(torch, "xpu") and torch.xpu.is_initialized() else None


def module() -> Any:
    """`torch.cuda` or its like, or None."""
    return getattr(torch_api.torch, own) if (own := kind()) else None


def index() -> int:
    """The GPU in use. A model on `cuda:1` leaves the current one at 0, where a call would build a context."""
    torch = torch_api.torch
    if kind() != "cuda":
        return int(module().current_device())
    started: list[int] = list(filter(torch._C._cuda_hasPrimaryContext, _cuda_devices()))
    return started[0] if len(started) == 1 else next(filter(torch.cuda.memory_reserved, started), started[0])


def name() -> str | None:
    return str(device.get_device_name(index())) if (device := module()) else None


def identity() -> DeviceFound | None:
    """For the launcher, to which an index means nothing."""
    if kind() != "cuda":
        return None
    with suppress(AssertionError, AttributeError, RuntimeError):
        uuid = torch_api.torch.cuda.get_device_properties(index()).uuid
        return DeviceFound(str(uuid), is_amd=bool(torch_api.torch.version.hip))
    return None


def _cuda_devices() -> Iterator[int]:
    """The current one first."""
    yield (current := torch_api.torch.cuda.current_device())
    yield from (other for other in range(torch_api.torch.cuda.device_count()) if other != current)


def synchronize() -> None:
    if device := module():
        device.synchronize(index())


def free_bytes() -> int | None:
    if not is_safe_to_profile() or not (device := module()):
        return None
    try:
        return int(device.mem_get_info(index())[0])
    except RuntimeError:  # some Intel GPUs cannot tell
        return None


def is_safe_to_profile() -> bool:
    """False while torch builds a graph or runs a backward pass.

    A device sync would void a graph capture, and autograd puts back the profiler state that it
    found, so no profiler may start or stop there.
    """
    if torch_api.torch is None:
        return True
    if torch_api.is_compiling_or_in_backward():
        return False
    is_capturing = getattr(module(), "is_current_stream_capturing", lambda: False)
    return not is_capturing()
