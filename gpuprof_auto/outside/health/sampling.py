"""Sampling the GPUs that this host's workers have named."""

from collections.abc import Callable

from gpuprof_auto.outside.health.drivers import sampler_of
from gpuprof_auto.outside.health.samples import Sample, save_sample
from gpuprof_auto.outside.runs.processes import read_processes
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import DeviceFound


def local_devices(run: RunDirectory) -> set[DeviceFound]:
    found = (process.last(DeviceFound) for process in read_processes(run) if process.folder.local_pid)
    return set(filter(None, found))


class Sampling:
    def __init__(self, run: RunDirectory, warn: Callable[[str, str], None]) -> None:
        self._run, self._warn = run, warn
        self._samplers: dict[DeviceFound, Callable[[], Sample] | None] = {}

    def find_devices(self) -> None:
        for device in local_devices(self._run) - self._samplers.keys():
            self._samplers[device] = None
            try:
                self._samplers[device] = sampler_of(device)
            except ModuleNotFoundError:  # both libraries are optional
                continue
            except Exception as error:  # amdsmi raises KeyError as it loads without ROCm
                library = "amdsmi" if device.is_amd else "NVML"
                self._warn("no-gpu-health", f"the GPUs' clocks and heat are not sampled: {library}: {error}")

    def sample(self) -> None:
        for device, sample in self._samplers.items():
            if sample:
                save_sample(self._run, device.uuid, sample())
