"""A script that prints, as JSON, what the installed torch can record. It starts no device."""

import importlib
import importlib.util
import json

from gpuprof_auto.settings.rocm import known_hang


def main() -> None:
    torch = importlib.import_module("torch")
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    kind = next(
        (k for k in ("npu", "cuda", "xpu") if hasattr(torch, k) and getattr(torch, k).is_available()), None
    )
    device = getattr(torch, kind or "cpu")
    traced = {activity.name.lower() for activity in torch.profiler.supported_activities()}
    can_record = {
        "CPU": True,
        "GPU": kind == "npu" or kind in traced,
        "MEM": hasattr(getattr(device, "memory", None), "_record_memory_history"),
        "CUDA_PROFILER": kind == "cuda",
    }
    devices = kind and f"{device.device_count()} x {'rocm' if kind == 'cuda' and torch.version.hip else kind}"
    activities = [activity for activity, can in can_record.items() if can]
    found = {"version": str(torch.__version__), "devices": devices, "activities": activities}
    print(json.dumps(found | {"hang": known_hang(may_start_hip=True)}))


if __name__ == "__main__":
    main()
