"""The logs of a server whose every move a test dictates, so that the right answers are plain sums. In ms."""

import hashlib
import os
from collections import defaultdict

import numpy as np

from gpuprof_auto.outside.runs.step_log import StepLog, record_type, trim
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import ProcessStarted, WorkerReady, encode
from gpuprof_auto.rundir.requests import EVENTS, HELD_BY
from gpuprof_auto.rundir.step_log import RINGS, UNKNOWN_COUNT, Header
from gpuprof_auto.settings.windows import STAGES
from tests.support.simulated_logs import CHRISTMAS_NS

DECODE_MS, TOKEN_MS, PREFILL_MS = 10, 0.1, 10  # a prefill takes the last, and the second for each token
NAMES, ROLES = ["gc generation 2", "schedule"], {"schedule": "schedule"}


def write_process(run, pid, records, rank=None, parent_pid=None, zero_ns=CHRISTMAS_NS):
    """`records` has arrays or lists of tuples, by kind."""
    folder = run / "processes" / f"{os.urandom(4).hex()}-node-{pid}"
    folder.mkdir(parents=True)
    journal = [ProcessStarted("node", pid, "3", parent_pid=parent_pid)]
    journal += [WorkerReady(rank, "scripted", False, None)] if rank else []
    (folder / "journal.jsonl").write_bytes(b"".join(map(encode, journal)))
    arrays = {kind: np.asarray(rows, record_type(RINGS[kind][0])) for kind, rows in records.items()}
    trim(folder / "steps.ring", StepLog(Header(zero_ns, 0, 1, []), NAMES, ROLES, arrays))


class ScriptedServer:
    """With `has_gpu`, a step returns after 1 ms, and `sync` waits for the GPU."""

    def __init__(self, has_gpu=False):
        self.has_gpu, self.ns, self._gpu_ns, self._is_idle = has_gpu, 10**12, 0, True
        self.worker, self.scheduler, self.front_end = (defaultdict(list) for _ in range(3))

    def wait(self, ms):
        self.ns += round(ms * 1e6)

    def idle(self, ms=1000):
        self.sync()
        self.wait(ms)
        self._is_idle = True

    def sync(self):
        self.ns = max(self.ns, self._gpu_ns)

    def step(self, stage, ms, batch, tokens):
        self.ns += 1
        start_ns, device_ns = self.ns, -1
        if self.has_gpu:
            began_ns, device_ns = max(self._gpu_ns, start_ns), round(ms * 1e6)
            self._gpu_ns = began_ns + device_ns
            self.worker["device_steps"].append((began_ns, self._gpu_ns, start_ns + 10**6, start_ns))
        self.wait(1 if self.has_gpu else ms)
        number, sizes = len(self.worker["steps"]) + 1, (batch, tokens, 100 * batch, STAGES.index(stage))
        self.worker["steps"].append((self.ns, 0, device_ns, number, *sizes, 0, self._is_idle, 0, 0, start_ns))
        self._is_idle = False

    def decode(self, steps, batch=1, ms=DECODE_MS):
        for _ in range(steps):
            self.step("decode", ms, batch, batch)
            self.sync()

    def prefill(self, tokens, batch=1):
        self.step("prefill", PREFILL_MS + TOKEN_MS * tokens, batch, tokens)

    def collect(self, ms, log=None):
        (self.scheduler if log is None else log)["pauses"].append((self.ns + round(ms * 1e6), 0, 0, self.ns))
        self.wait(ms)

    def load(self, running, waiting, held_by=None, cache_use=0.5):
        self.scheduler["loads"].append((running, waiting, 8, HELD_BY.index(held_by), cache_use, self.ns))

    def event(self, request, event, prompt=UNKNOWN_COUNT, cached=UNKNOWN_COUNT, output=UNKNOWN_COUNT):
        self.ns += 1
        log = self.front_end if event in ("arrived", "sent") or "delivered" in event else self.scheduler
        key = hashlib.sha1(request.encode()).digest()[:8]
        log["request_events"].append((key, EVENTS.index(event), prompt, cached, output, self.ns))
        if event in ("arrived", "queued"):
            log["request_ids"].append((key, request.encode(), self.ns))

    def arrive(self, request, prompt):
        for event in ("arrived", "sent", "queued"):
            self.event(request, event, prompt)

    def start(self, request, prompt):
        """From the queue to its first token."""
        self.event(request, "scheduled", cached=0)
        self.prefill(prompt)
        self.sync()
        self.event(request, "first_token")

    def finish(self, request, output):
        self.event(request, "finished", output=output)
        self.event(request, "delivered")

    def serve_alone(self, request, prompt=100, output=11):
        self.arrive(request, prompt)
        self.start(request, prompt)
        self.decode(output - 1)
        self.finish(request, output)
        self.idle()

    def warm_up(self):
        """So that the usual times are known."""
        for number in range(10):
            self.serve_alone(f"usual-{number}", 100 * (1 + number))
        return self

    def write(self, run, is_apart=False):
        """`is_apart` gives the scheduler a process of its own, as vLLM does with several GPUs."""
        write_process(run, 1, self.front_end)
        if is_apart:
            write_process(run, 2, self.scheduler, parent_pid=1)
        write_process(run, 3, self.worker | ({} if is_apart else self.scheduler), Rank(), parent_pid=2)
        return run
