"""Makes a CPU build of torch answer from the double. Each function is checked against the real signature."""

import inspect
import json
import os
import pickle
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.gpu_double.cuda import Gpu


def log(*words):
    with Path("gpu.log").open("a") as file:
        print(*words, file=file)


def install(kind="cuda", gpu=None):
    gpu, module = gpu or Gpu(), getattr(torch, kind)
    _replace(module, "Event", gpu.Event, lambda enable_timing=False, blocking=False: None)
    for name in ("current_device", "current_stream", "is_current_stream_capturing", "mem_get_info", "stream"):
        _replace(module, name, getattr(gpu, name))
    _replace(module, "device", gpu.on_device)
    _replace(module, "is_initialized", lambda: True)
    _replace(module, "get_device_name", lambda device=None: "NVIDIA H200")
    known = {"uuid": os.environ["GPU_UUID"]} if "GPU_UUID" in os.environ else {}  # only then is NVML asked
    _replace(module, "get_device_properties", lambda device=None: SimpleNamespace(**known))
    _replace(module, "device_count", lambda: 2)
    _replace(
        module, "memory_reserved", lambda device: sum(w.stream.startswith(f"{device}:") for w in gpu.work)
    )
    _replace(module, "synchronize", lambda device=None: (log("sync"), gpu.synchronize(device)))
    _replace(module.memory, "_dump_snapshot", _dump_snapshot)
    history = getattr(module.memory, "_record_memory_history_impl", None)
    _replace(module.memory, "_record_memory_history", lambda **keys: log("history", *keys.values()), history)
    _replace(torch.cuda.profiler, "start", lambda: log("cudaProfilerStart"))
    _replace(torch.cuda.profiler, "stop", lambda: log("cudaProfilerStop"))
    torch._C._cuda_hasPrimaryContext = lambda device: device in gpu.contexts
    _add_kernels_to_traces(gpu)
    return gpu


def _replace(owner, name, function, real=None):
    signature = inspect.signature(real or getattr(owner, name))

    def checked(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, checked)


def _dump_snapshot(filename):
    log("snapshot")
    Path(filename).write_bytes(pickle.dumps({"segments": [], "device_traces": [[]]}))


def _add_kernels_to_traces(gpu):
    enable, disable, began_ns = torch.autograd._enable_profiler, torch.autograd._disable_profiler, 0

    def start(*args):
        nonlocal began_ns
        enable(*args)
        began_ns = time.monotonic_ns()

    def stop():
        result, ended_ns = disable(), time.monotonic_ns()

        def save(path):
            result.save(path)
            trace = json.loads(Path(path).read_text())
            zero_ns = trace["baseTimeNanoseconds"] - (time.time_ns() - time.monotonic_ns())
            trace["traceEvents"] += gpu.trace(
                began_ns, ended_ns, zero_ns, os.getpid(), threading.get_native_id()
            )
            Path(path).write_text(json.dumps(trace, indent=2))

        return SimpleNamespace(save=save) if gpu.work else result

    torch.autograd._enable_profiler, torch.autograd._disable_profiler = start, stop
