"""A script that measures one device and its host, and prints the rates as JSON. Its argument is the index."""

import importlib
import importlib.util
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

torch: Any = importlib.import_module("torch")

Work = tuple[Callable[[], object], float]  # a call, and the operations or bytes in it

_ROUNDS = 5
_ROUND_S = 0.06
# Every size that fits is measured, so that ranks have one in common without having to agree on it.
_GPU_EDGES = (8192, 4096, 2048)
_CPU_EDGE = 1024
_THROTTLE_BITS = {
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


def matmul(edge: int, device: Any) -> Work:
    edge, dtype = (edge // 4, torch.float32) if device.type == "cpu" else (edge, torch.bfloat16)
    left, right, product = (torch.randn(edge, edge, dtype=dtype, device=device) for _ in range(3))
    return lambda: torch.matmul(left, right, out=product), 2 * edge**3


def increment(edge: int, device: Any) -> Work:
    values = torch.zeros(2 * edge**2, dtype=torch.int32, device=device)  # 128 Mi at the full size
    return lambda: values.add_(1), 2 * values.nbytes


def host_to_device(edge: int, device: Any) -> Work:
    source = torch.zeros(4 * edge**2, dtype=torch.uint8, pin_memory=device.type != "cpu")
    target = torch.empty_like(source, device=device)
    return lambda: target.copy_(source), source.nbytes


def host_cpu(edge: int, device: Any) -> Work:
    """Plain Python, as a scheduler is."""
    return lambda: sorted({number: str(number) for number in range(2000)}.values()), 1


def measure(index: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    kind = accelerator_kind()
    gpu = getattr(torch, kind) if kind else None
    if gpu:
        index %= gpu.device_count()  # a launcher may show each rank its own GPU only
        gpu.set_device(index)
    device = torch.device(f"{kind}:{index}" if kind else "cpu")
    free_bytes = gpu.mem_get_info()[0] if gpu else 0
    edges = [edge for edge in _GPU_EDGES if 16 * edge**2 <= free_bytes] if gpu else [_CPU_EDGE]
    if not edges:
        raise SystemExit(f"only {free_bytes >> 20} MiB of the device are free")
    result: dict[str, Any] = {"device": "CPU", "rates": {}}
    for _ in range(_ROUNDS):  # outermost, so that a passing disturbance spoils one round of a test at most
        for test in (matmul, increment, host_to_device, host_cpu):
            for edge in [0] if test is host_cpu else edges:
                call, amount = test(edge, device)
                in_graph = (
                    kind == "cuda" and test in (matmul, increment) and importlib.util.find_spec("triton")
                )
                seconds = _seconds_in_graph(call) if in_graph else _seconds_by_clock(call, gpu)
                result["rates"].setdefault(test.__name__, {}).setdefault(edge, []).append(amount / seconds)
                if gpu and test is matmul and edge == edges[0]:  # while it is still hot
                    result |= _describe(gpu.get_device_properties(index))
                del call
    return result


def accelerator_kind() -> str | None:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    kinds = (kind for kind in ("npu", "cuda", "xpu") if hasattr(torch, kind))
    return next((kind for kind in kinds if getattr(torch, kind).is_available()), None)


def _seconds_in_graph(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()  # it runs on a stream of its own
    milliseconds = importlib.import_module("triton.testing").do_bench_cudagraph(
        call, rep=10, return_mode="median"
    )
    return float(milliseconds) / 1000


def _seconds_by_clock(call: Callable[[], object], gpu: Any) -> float:
    """The mean, since the fastest call would hide a competing process."""
    synchronize = gpu.synchronize if gpu else lambda: None
    call()
    synchronize()
    calls, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < _ROUND_S or not calls:
        call()
        synchronize()
        calls += 1
    return elapsed / calls


def _describe(properties: Any) -> dict[str, Any]:
    uuid = getattr(properties, "uuid", None)
    found: dict[str, Any] = {"device": properties.name, "uuid": uuid and f"GPU-{uuid}"}
    with suppress(Exception):  # NVML is absent, or this device does not tell
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        handle = nvml.nvmlDeviceGetHandleByUUID(found["uuid"])
        found["clocks_mhz"] = {
            "sm": nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
            "sm_max": nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM),
            "memory": nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_MEM),
        }
        bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        found["throttle_reasons"] = [reason for bit, reason in _THROTTLE_BITS.items() if bits & bit]
    return found


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
