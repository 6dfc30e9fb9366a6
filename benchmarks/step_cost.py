"""All that gpuprof-run adds to a decode step of real SGLang, and its memory over ten million steps."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.ratios import Ratio, print_ratios
from tests.engines import sglang
from tests.support.models import save_tiny_llama
from tests.support.programs import BIN

PROGRAMS = Path(__file__).with_name("programs")


def added_to_a_step(folder: Path) -> list[Ratio]:
    model, result = save_tiny_llama(folder / "model"), folder / "cost.json"
    search_path = f"PYTHONPATH={PROGRAMS / 'step_timer'}:{sglang.environment('1.0.1')['PYTHONPATH']}"
    launcher = ["env", search_path, "gpuprof-run", "-o", "run"]
    with sglang.serving("1.0.1", model, folder, launcher=launcher, STEP_COST=str(result)) as server:
        while not result.exists():
            server.generate([5, 6, 7], 200)
        server.stop()
    us = {name: ns / 1000 for name, ns in json.loads(result.read_text()).items()}
    return [
        Ratio("A step's probes, in a tight loop", us["warm"], us["step"], "us", 200),
        Ratio("The same in place, and our second thread", us["all"] + us["watcher"], us["step"], "us", 200),
    ]


def memory_growth(folder: Path) -> Ratio:
    options = ["-o", folder / "long-run", "--step-function=__main__:step=decode", "--span=__main__:work"]
    command = [BIN / "gpuprof-run", *options, sys.executable, PROGRAMS / "many_steps.py"]
    growth_kb = float(subprocess.check_output(command))
    return Ratio("Memory gained from step 2,000,000 to 10,000,000", growth_kb, None, "kB", below=1000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        ratios = [*added_to_a_step(Path(name)), memory_growth(Path(name))]
    sys.exit(not print_ratios("SGLang", ratios))
