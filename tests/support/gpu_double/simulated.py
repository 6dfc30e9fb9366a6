"""Ranks of the double's server on simulated clocks, written down as the step logs that they would leave.

Times on the GPU come from the real `DeviceTimer`. Real processes are too slow for thousands of runs.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from gpuprof_auto.inside.steps import device_time
from gpuprof_auto.outside.runs.step_log import StepLog, record_type, trim
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import ProcessStarted, WorkerReady, encode
from gpuprof_auto.rundir.step_log import RINGS, UNKNOWN_NS, Header
from gpuprof_auto.settings.windows import STAGES
from tests.support.gpu_double.cuda import Gpu, SimulatedClock
from tests.support.gpu_double.server import SYNC_IN_STEP, Server
from tests.support.gpu_double.timeline import Timeline

ROLES = {"schedule": "schedule", "forward": "forward", "sample": "sample", "process_results": "results"}
NAMES = [*ROLES, "gc generation 2"]


class LoggedServer(Server):
    """Logs what `probes.toml` would."""

    def __init__(self, *args, **keywords):
        super().__init__(*args, **keywords)
        self.records = {kind: [] for kind in RINGS}
        self._timer, self._steps = device_time.DeviceTimer(self.gpu), []

    @contextmanager
    def _span(self, name, ring="spans"):
        start_ns = self.gpu.clock.now_ns()
        self.gpu.clock.sleep(1000)
        yield
        self.records[ring].append((self.gpu.clock.now_ns(), 0, NAMES.index(name), start_ns))
        self.gpu.clock.sleep(1000)

    def schedule(self, batch):
        with self._span("schedule"):
            super().schedule(batch)

    def collect_garbage(self, batch):
        with self._span("gc generation 2", "pauses"):
            self._sleep(batch.collection)

    def run_batch(self, batch):
        step = SimpleNamespace(batch=batch, start_ns=self.gpu.clock.now_ns(), ns=UNKNOWN_NS)
        step.source, step.device_marks = SimpleNamespace(has_work_probes=True), None
        self._steps.append(step)
        return super().run_batch(batch)

    def forward(self, batch):
        with self._span("forward"):
            self._timer.mark(self._steps[-1], True)
            super().forward(batch)
            self._timer.mark(self._steps[-1], True)

    def sample(self, step, waits):
        with self._span("sample"):
            super().sample(step, waits)
        self._steps[-1].end_ns = self.gpu.clock.now_ns()
        self.collect(self._steps[-1])

    def process_results(self, step):
        with self._span("process_results"):
            super().process_results(step)

    def collect(self, ended=None):
        for step, start_ns, end_ns, launched_ns, _ in self._timer.collect(ended):
            step.ns = end_ns - start_ns
            self.records["device_steps"].append((start_ns, end_ns, launched_ns, step.start_ns))

    def write(self, run, rank):
        self.collect()
        for number, step in enumerate(self._steps, 1):
            batch = step.batch
            sizes = batch.size, batch.tokens, 100 * batch.size, STAGES.index(batch.stage)
            self.records["steps"].append(
                (
                    step.end_ns,
                    0,
                    step.ns,
                    number,
                    *sizes,
                    False,
                    number == 1,
                    batch.is_graph,
                    0,
                    step.start_ns,
                )
            )
            if batch.produced is not None:
                self.records["results"].append((batch.produced, batch.tokens - batch.size, step.start_ns))
        folder = run / "processes" / f"{os.urandom(4).hex()}-node-{1000 + rank.number}"
        folder.mkdir(parents=True)
        journal = ProcessStarted("node", 1000 + rank.number, "3"), WorkerReady(rank, "double", False, None)
        (folder / "journal.jsonl").write_bytes(b"".join(map(encode, journal)))
        records = {kind: np.array(rows, record_type(RINGS[kind][0])) for kind, rows in self.records.items()}
        trim(folder / "steps.ring", StepLog(Header(1_798_200_000 * 10**9, 0, 1, []), NAMES, ROLES, records))


def simulate(run, batches_by_rank, loop=SYNC_IN_STEP, slowness=None, are_replicas=False):
    """Writes the run, and returns its servers."""
    ranks, servers = len(batches_by_rank), []
    shared = Timeline(ranks)
    for rank, batches in enumerate(batches_by_rank):
        gpu = Gpu(*((Timeline(), 0) if are_replicas else (shared, rank)), SimulatedClock())
        gpu.drift = 3e-5 * (-1) ** rank
        servers.append(LoggedServer(gpu, batches, loop, slowness[rank] if slowness else 1))
    with (
        patch.object(device_time, "monotonic_ns", lambda: server.gpu.clock.now_ns()),
        patch.object(device_time.accelerator, "index", int),
    ):
        turns = [one.serve() for one in servers]
        for _ in range(len(batches_by_rank[0]) + 1):
            for server, turn in zip(servers, turns, strict=True):  # noqa: B007 - the clock reads it
                next(turn, None)
        for number, server in enumerate(servers):
            server.write(
                run, Rank(number, ranks, 0, dp=number) if are_replicas else Rank(number, ranks, number)
            )
    return servers
