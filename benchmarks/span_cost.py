"""What a span adds to the call of an empty method, beside SGLang 1.0.1's `profile_method`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.ratios import Ratio, print_ratios
from tests.engines import sglang
from tests.support.nvtx import NvtxListener

TIMING_PROGRAM = Path(__file__).with_name("programs") / "time_spans.py"


def measure(case: str, mode: str, target: float, **variables: str) -> Ratio:
    output = subprocess.check_output(
        ["python", TIMING_PROGRAM, mode],
        env=sglang.environment("1.0.1", KINETO_LOG_LEVEL="6", **variables),
        text=True,
    )
    added_ns = json.loads(output.splitlines()[-1])
    return Ratio(case, added_ns["gpuprof"], added_ns["sglang"], "ns", target)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # With no log to write to, the tool receives each range and does nothing with it.
        tool = NvtxListener(Path(folder)).variables["NVTX_INJECTION64_PATH"]
        nvtx_on = {"SGLANG_ENABLE_NVTX_SCHEDULER": "1"}
        ratios = [
            measure("Idle", "idle", 1 / 3),
            measure("In the step log, against its idle", "idle", 0.4, GPUPROF_DIR=folder),
            measure("The same with the twin", "idle", 1.4, GPUPROF_DIR=folder, GPUPROF_PURE_PYTHON="1"),
            measure("Under torch.profiler", "profiler", 1 / 3),
            measure("NVTX on, no tool attached", "idle", 1 / 5, **nvtx_on),
            measure("NVTX on, a tool attached", "idle", 1 / 5, **nvtx_on, NVTX_INJECTION64_PATH=tool),
        ]
    sys.exit(not print_ratios("SGLang", ratios))


if __name__ == "__main__":
    main()
