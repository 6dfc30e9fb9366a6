"""Real SGLang with two ranks, one of which can be made to hang and then to go on."""

import os
import signal
import time
from contextlib import contextmanager

from gpuprof_auto.outside.hangs.record import read_hangs
from gpuprof_auto.rundir.layout import RunDirectory
from tests.engines import sglang
from tests.engines.servers import traffic
from tests.support.programs import RunFolder, eventually

REASONS = ["blocked", "gil", "stopped"]
PROBES = """
version = 1
[[probe]]
at = "sglang.srt.model_executor.model_runner:ModelRunner.forward"
span = false
before = "tests.engines.stand_ins.troubles:hang"
"""


@contextmanager
def sglang_in_trouble(model, folder):
    """Yields a function of a reason and a rank, which gives the launcher's verdict and the seconds to it."""
    run = RunFolder(folder / "run")
    (folder / "hang.toml").write_text(PROBES)

    def hangs():
        return read_hangs(RunDirectory(run.directory))

    def hang(reason, rank):
        before, pid, began_s = len(hangs()), run.status()[rank]["pid"], time.monotonic()
        flag = folder / f"{reason}-{rank}"
        flag.touch()
        if reason == "stopped":
            os.kill(pid, signal.SIGSTOP)
        verdict, took_s = eventually(lambda: hangs()[before:], 40)[0], time.monotonic() - began_s
        flag.unlink(missing_ok=True)
        os.kill(pid, signal.SIGCONT)
        eventually(lambda: hangs()[-1].ended)
        return verdict, took_s

    launcher = ["gpuprof-run", "-o", run.directory, "--probes=hang.toml"]
    with sglang.serving("1.0.1", model, folder, ["--tp=2"], launcher) as server:
        with traffic(lambda: server.generate([5, 6, 7], 200), clients=1) as answers:
            eventually(lambda: answers)
            yield hang
        server.stop()
