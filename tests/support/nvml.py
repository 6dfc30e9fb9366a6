"""GPUs that the real pynvml finds through a stand-in for the driver's library."""

import subprocess
from pathlib import Path

HEAT, POWER_CAP, IDLE = 0x40, 0x4, 0x1


def uuid_of(index):
    return f"{index:08x}-0000-0000-0000-000000000000"


class StandInGpus:
    def __init__(self, folder):
        self._folder = folder
        source, library = Path(__file__).with_suffix(".c"), folder / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self.variables = {"LD_LIBRARY_PATH": str(folder), "STAND_IN_GPUS": str(folder)}

    def set(self, index, mhz=1980, reasons=0, celsius=60, watts=500, errors=0):
        (new := self._folder / "new").write_text(f"{mhz} {reasons} {celsius} {1000 * watts} {errors}")
        new.replace(self._folder / f"GPU-{uuid_of(index)}")
