"""The device that the program uses, through torch's module for it. Asking never starts one."""

import sys
from typing import Any

from gpuprof_auto.inside import torch_api


def kind() -> str | None:
    """`cuda`, which is also ROCm, `xpu` or `npu`."""
    torch = torch_api.torch
    if torch is None:
        return None
    # First, because torch_npu can make torch.cuda answer for it.
    if "torch_npu" in sys.modules and hasattr(torch, "npu") and torch.npu.is_initialized():
        return "npu"
    # Before a worker has chosen its GPU, any call would build a context on GPU 0, and keep that memory.
    if torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(torch.cuda.current_device()):
        return "cuda"
    return "xpu" if hasattr(torch, "xpu") and torch.xpu.is_initialized() else None


def module() -> Any:
    """`torch.cuda` or its like, or None."""
    return getattr(torch_api.torch, name) if (name := kind()) else None


def synchronize() -> None:
    if device := module():
        device.synchronize()


def free_bytes() -> int | None:
    if not is_real_execution() or not (device := module()):
        return None
    try:
        return int(device.mem_get_info()[0])
    except RuntimeError:  # some Intel GPUs cannot tell
        return None


def is_real_execution() -> bool:
    """False while torch builds a graph or runs a backward pass.

    A device sync would void a graph capture, and autograd puts back the profiler state that it
    found, so no profiler may start or stop there.
    """
    if torch_api.torch is None:
        return True
    if torch_api.is_compiling_or_in_backward():
        return False
    is_capturing = getattr(module(), "is_current_stream_capturing", bool)
    return not is_capturing()
