"""Asking NVML or amdsmi about one GPU. Their indexes ignore the program's choice of devices, so by UUID."""

import importlib
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import UUID

from gpuprof_auto.outside.health import samples
from gpuprof_auto.outside.health.samples import UNKNOWN, Sample
from gpuprof_auto.rundir.records import DeviceFound

_NVML_REASONS = {
    0x2: samples.CLOCK_SETTING,
    0x4: samples.POWER_CAP,
    0x8: samples.HARDWARE,
    0x20 | 0x40: samples.HEAT,
    0x80: samples.POWER_BRAKE,
}
_AMD_REASONS = {
    "active_ppt_pwr": samples.POWER_CAP,
    **dict.fromkeys((f"active_{part}_thrm" for part in ("prochot", "socket", "vr", "hbm")), samples.HEAT),
}


def sampler_of(device: DeviceFound) -> Callable[[], Sample]:
    """Raises whatever the library does."""
    return _of_amd(device.uuid) if device.is_amd else _of_nvidia(device.uuid)


def _of_nvidia(uuid: str) -> Callable[[], Sample]:
    nvml = importlib.import_module("pynvml")
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def errors(kind: int) -> int:
        return _first(lambda: nvml.nvmlDeviceGetTotalEccErrors(gpu, kind, nvml.NVML_VOLATILE_ECC))

    def sample() -> Sample:
        bits = _first(
            lambda: nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu),
            lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu),
        )
        return Sample(
            time.time_ns(),
            _first(lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)),
            _first(lambda: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM)),
            sum(reason for mask, reason in _NVML_REASONS.items() if max(bits, 0) & mask),
            _first(
                lambda: nvml.nvmlDeviceGetTemperatureV(gpu, nvml.NVML_TEMPERATURE_GPU),
                lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
            ),
            _first(lambda: nvml.nvmlDeviceGetPowerUsage(gpu) // 1000),
            errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        )

    return sample


def _of_amd(uuid: str) -> Callable[[], Sample]:
    """HIP's UUID is the serial number's hexadecimal digits, as text."""
    smi = importlib.import_module("amdsmi")
    smi.amdsmi_init()
    serial = f"0x{UUID(uuid).bytes.decode()}".lower()
    gpus = smi.amdsmi_get_processor_handles()
    gpu = {smi.amdsmi_get_gpu_asic_info(one)["asic_serial"].lower(): one for one in gpus}[serial]
    hottest = smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT

    def violations() -> int:
        status = smi.amdsmi_get_violation_status(gpu)
        if all(status[key] == "N/A" for key in _AMD_REASONS):
            raise LookupError
        return sum({reason for key, reason in _AMD_REASONS.items() if status[key] is True})

    def before_mi300() -> int:
        return samples.HARDWARE if smi.amdsmi_get_gpu_metrics_info(gpu)["throttle_status"] is True else 0

    def sample() -> Sample:
        return Sample(
            time.time_ns(),
            _first(lambda: smi.amdsmi_get_clock_info(gpu, smi.AmdSmiClkType.GFX)["clk"]),
            _first(lambda: smi.amdsmi_get_clock_info(gpu, smi.AmdSmiClkType.GFX)["max_clk"]),
            _first(violations, before_mi300, lambda: 0),
            _first(lambda: smi.amdsmi_get_temp_metric(gpu, *hottest)),
            _first(
                lambda: smi.amdsmi_get_power_info(gpu)["current_socket_power"],
                lambda: smi.amdsmi_get_power_info(gpu)["average_socket_power"],
            ),
            _first(lambda: smi.amdsmi_get_gpu_total_ecc_count(gpu)["correctable_count"]),
            _first(lambda: smi.amdsmi_get_gpu_total_ecc_count(gpu)["uncorrectable_count"]),
        )

    return sample


def _first(*questions: Callable[[], Any]) -> int:
    """The first answer that is a number. Each GPU, driver and library lacks some."""
    for ask in questions:
        with suppress(Exception):
            if 0 <= (answer := int(ask())) < 2**62:
                return answer
    return UNKNOWN
