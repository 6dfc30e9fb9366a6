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
LARGE_BATCH = 256


def step_times_us(folder: Path, **variables: str) -> dict[str, float]:
    folder.mkdir()
    model, result = save_tiny_llama(folder / "model"), folder / "cost.json"
    search_path = f"PYTHONPATH={PROGRAMS / 'step_timer'}:{sglang.environment('1.0.1')['PYTHONPATH']}"
    launcher = ["env", search_path, "gpuprof-run", "-o", "run"]
    flags = ["--max-total-tokens=16384", f"--max-running-requests={LARGE_BATCH}"]
    with sglang.serving(
        "1.0.1", model, folder, flags, launcher, STEP_COST=str(result), **variables
    ) as server:
        sampling = {"max_new_tokens": 30, "ignore_eos": True}
        server.call("/generate", {"input_ids": [[5, 6, 7]] * LARGE_BATCH, "sampling_params": sampling})
        for _ in range(25):  # the timer needs 4,500 steps
            server.generate([5, 6, 7], 200)
        server.stop()
    return {name: ns / 1000 for name, ns in json.loads(result.read_text()).items()}


def added_to_a_step(folder: Path) -> list[Ratio]:
    us, twin = step_times_us(folder / "native"), step_times_us(folder / "twin", GPUPROF_PURE_PYTHON="1")
    small, large = us["warm at 1"], us[f"warm at {LARGE_BATCH}"]
    return [
        Ratio("In place, with our second thread", us["all"] + us["watcher"], us["step"], "us", 0.01),
        Ratio("By the mean, which has the rare work too", us["mean"] + us["watcher"], us["step"], "us", None),
        Ratio("In place, with the twin", twin["all"] + twin["watcher"], twin["step"], "us", 0.045),
        Ratio("A request is queued, in place", us["queueing"], None, "us"),
        Ratio("Its probes, in a tight loop", small, us["step"], "us", 0.005),
        Ratio(f"Those at batch {LARGE_BATCH}, beside batch 1", large, small, "us", 1.2),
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
