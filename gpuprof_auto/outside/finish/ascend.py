"""Turning the raw data of an Ascend NPU's profiler into a trace, with torch_npu's own tool."""

import subprocess
import sys
from pathlib import Path

from gpuprof_auto.errors import InputError

_ANALYSE = "import sys; from torch_npu.profiler.profiler import analyse; analyse(sys.argv[1])"


def ascend_trace(folder: Path) -> Path:
    done = subprocess.run(
        [sys.executable, "-c", _ANALYSE, folder], capture_output=True, text=True, errors="replace"
    )
    if trace := next(folder.glob("*/ASCEND_PROFILER_OUTPUT/trace_view.json"), None):
        return trace
    last_words = (done.stderr or done.stdout).strip().rpartition("\n")[2]
    raise InputError(f"torch_npu made no trace of it ({last_words})")
