"""How long a capture of five steps stops a SmolLM2 server, beside the engine's own /start_profile.

The two take turns in one server, each recording CPU activity without stacks or shapes.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.ratios import Ratio, print_ratios
from tests.engines import sglang, vllm
from tests.engines.downloads import SMOL_MODEL
from tests.support.programs import Trace

PROGRAMS = Path(__file__).with_name("programs")
CAPTURES = 5
STEPS = 5
PROMPT = [5, 6, 7]


def launcher(engine: str, windows: list[str], options: list[str]) -> list[str]:
    probes = f"--probes={PROGRAMS / f'{engine}_pauses.toml'}"
    return ["gpuprof-run", "-o", "ours", probes, f"--capture={','.join(windows)}", *options]


def serve_sglang(folder: Path, options: list[str]) -> None:
    """Each takes five decode steps from the middle of every other request."""
    length = 40
    starts = [length * request + length // 2 for request in range(2 * CAPTURES)]
    command = launcher("sglang", [f"decode:{STEPS}:start_step={start}" for start in starts[::2]], options)
    own = {"num_steps": STEPS, "activities": ["CPU"], "with_stack": False, "record_shapes": False}
    with sglang.serving("1.0.1", SMOL_MODEL, folder, launcher=command, PAUSE_LOGS=str(folder)) as server:
        for start in starts[1::2]:
            server.generate(PROMPT, length)
            server.call("/start_profile", own | {"output_dir": str(folder / "own"), "start_step": start})
            server.generate(PROMPT, length)
        server.stop()


def serve_vllm(folder: Path, options: list[str]) -> None:
    """Each takes every other request whole: a prefill step and four decode steps."""
    windows = [f"any:{STEPS}:start_step={1 + 2 * STEPS * turn}" for turn in range(CAPTURES)]
    own = {"profiler": "torch", "torch_profiler_dir": str(folder / "own"), "torch_profiler_with_stack": False}
    flags = [f"--profiler-config={json.dumps(own)}"]
    with vllm.serving(
        SMOL_MODEL, folder, flags, launcher("vllm", windows, options), PAUSE_LOGS=str(folder)
    ) as server:
        for _ in range(CAPTURES):
            server.generate([PROMPT], STEPS)
            server.call("/start_profile", {})
            server.generate([PROMPT], STEPS)
            server.call("/stop_profile", {})
        server.stop()


def median_pause_ms(log: Path) -> float:
    parts = [float(line) for line in log.read_text().split()]
    assert len(parts) == 2 * CAPTURES, parts
    return statistics.median(start + stop for start, stop in zip(parts[::2], parts[1::2], strict=True))


def measure(case: str, serve: Callable[[Path, list[str]], None], options: list[str], target: float) -> Ratio:
    with tempfile.TemporaryDirectory() as name:
        serve(folder := Path(name), options)
        steps = [len(Trace(path).steps) for path in folder.glob("*/*.gz")]
        assert [count for count in steps if count] == [STEPS] * (2 * CAPTURES), steps
        ours, theirs = median_pause_ms(folder / "gpuprof"), median_pause_ms(folder / "engine")
    return Ratio(case, ours, theirs, "ms", target)


if __name__ == "__main__":
    ratios = [
        measure("SGLang 1.0.1", serve_sglang, [], 1 / 5),
        measure("SGLang 1.0.1, `--light`", serve_sglang, ["--light"], 1 / 100),
        measure("vLLM 0.32", serve_vllm, [], 1 / 5),
    ]
    sys.exit(not print_ratios("The engine's own", ratios))
