"""How long a capture of five decode steps stops SGLang 1.0.1, beside its own /start_profile.

The two take turns in one SmolLM2 server, each recording CPU activity without stacks or shapes.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.ratios import Ratio, print_ratios
from tests.engines import sglang
from tests.engines.downloads import SMOL_MODEL
from tests.support.programs import Trace

PROGRAMS = Path(__file__).with_name("programs")
CAPTURES = 5
STEPS = 5
REQUEST_STEPS = 40
OWN_SETTINGS = {"num_steps": STEPS, "activities": ["CPU"], "with_stack": False, "record_shapes": False}


def middle_of_request(index: int) -> int:
    return index * REQUEST_STEPS + REQUEST_STEPS // 2


def median_pause_ms(log: Path) -> float:
    parts = [float(line) for line in log.read_text().split()]
    assert len(parts) == 2 * CAPTURES, parts
    return statistics.median(start + stop for start, stop in zip(parts[::2], parts[1::2], strict=True))


def measure(case: str, options: list[str], target: float) -> Ratio:
    windows = [f"--capture=decode:{STEPS}:start_step={middle_of_request(2 * n)}" for n in range(CAPTURES)]
    probes = f"--probes={PROGRAMS / 'sglang_pauses.toml'}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        launcher = ["gpuprof-run", "-o", "ours", probes, *windows, *options]
        with sglang.serving("1.0.1", SMOL_MODEL, folder, launcher=launcher, PAUSE_LOGS=name) as server:
            for n in range(CAPTURES):
                server.generate([5, 6, 7], REQUEST_STEPS)
                own = {"output_dir": f"{name}/own", "start_step": middle_of_request(2 * n + 1)}
                server.call("/start_profile", OWN_SETTINGS | own)
                server.generate([5, 6, 7], REQUEST_STEPS)
            server.stop()
        captured = [Trace(path).steps for path in folder.glob("*/*-TP-0*.gz")]
        assert captured == [["step[DECODE bs=1]"] * STEPS] * (2 * CAPTURES), captured
        return Ratio(
            case, median_pause_ms(folder / "gpuprof"), median_pause_ms(folder / "engine"), "ms", target
        )


if __name__ == "__main__":
    ratios = [measure("Five steps", [], 5), measure("Five steps, `--light`", ["--light"], 100)]
    sys.exit(not print_ratios("SGLang", ratios))
