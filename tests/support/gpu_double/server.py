"""One rank of a small engine on the double. It knows what really happened in each step."""

import gc
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

from tests.support.gpu_double.cuda import Kernel, Stream

# Where the host waits for the GPU: for this step after it, or inside it; for the step before; or rarely.
SYNC, SYNC_IN_STEP, OVERLAP, BACKLOG = LOOPS = "sync", "sync in step", "overlap", "backlog"
LAYERS, BACKLOG_STEPS = 4, 8
GEMM, ATTENTION = "nvjet_tst_128x8_64x12_2x1_v_bz_TNT", "flash_fwd_splitkv_kernel"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"


@dataclass
class Batch:
    """Times are in ms."""

    kernels: float
    launches: float = 1
    schedule: float = 0.5
    stage: str = "decode"
    size: int = 8
    tokens: int = 8
    produced: int | None = None  # with speculation
    is_graph: bool = False
    delays: dict = field(default_factory=dict)  # by rank and `schedule` or `forward`
    collects: int | None = None  # the rank that collects garbage while it schedules
    collection: float = 0  # how long that takes on a simulated clock


@dataclass
class Done:
    batch: Batch
    began_ns: int
    work: list


class Server:
    def __init__(self, gpu, batches, loop=SYNC, slowness=1.0, exchange=ALL_REDUCE):
        self.gpu, self.batches, self.loop = gpu, batches, loop
        self.slowness, self.exchange = slowness, exchange
        self.rank, self.ranks = gpu.rank, len(gpu.timeline.work)
        self.stream = Stream(gpu, 0, 1 if loop == OVERLAP else 0)
        self.done = []

    def serve(self):
        """Yields after each step's launches, so that simulated ranks can take turns."""
        unread = deque()
        for number, batch in enumerate(self.batches, 1):
            self.schedule(batch)
            unread.append(step := self.run_batch(batch))
            yield
            waits = self.loop == SYNC_IN_STEP or (self.loop == BACKLOG and number % BACKLOG_STEPS == 0)
            self.sample(step, waits)
            while len(unread) > (self.loop == OVERLAP) and (self.loop != BACKLOG or waits):
                self.process_results(unread.popleft())
        self.gpu.wait_for(self.gpu.work[-1])

    def schedule(self, batch):
        self._sleep(batch.schedule + batch.delays.get((self.rank, "schedule"), 0))
        if batch.collects == self.rank:
            self.collect_garbage(batch)

    def collect_garbage(self, batch):
        gc.collect()

    def run_batch(self, batch):
        step, first = Done(batch, self.gpu.clock.now_ns(), []), len(self.gpu.work)
        with self.gpu.stream(self.stream):
            self.forward(batch)
        step.work = [work for work in self.gpu.work[first:] if work.name]
        self.done.append(step)
        return step

    def forward(self, batch):
        layer_ns = batch.kernels * 1e6 * self.slowness / LAYERS
        layer = [Kernel(GEMM, int(0.3 * layer_ns)), Kernel(ATTENTION, int(0.3 * layer_ns))]
        layer += [Kernel(GEMM, int(0.4 * layer_ns))]
        layer += [Kernel(self.exchange, 20_000, is_collective=True)] if self.ranks > 1 else []
        kernels = [*layer * LAYERS, Kernel("argmax_kernel", 10_000)]
        self._sleep(batch.delays.get((self.rank, "forward"), 0))
        if batch.is_graph:
            self.replay(kernels, batch)
        else:
            for kernel in kernels:
                self.gpu.launch(kernel, batch.launches * 1e6 / len(kernels))

    def replay(self, kernels, batch):
        self.gpu.replay(kernels, batch.launches * 1e6)

    def sample(self, step, waits):
        if waits:
            self.gpu.wait_for(step.work[-1])

    def process_results(self, step):
        self.gpu.wait_for(step.work[-1])
        self._sleep(0.05)

    def truth(self):
        """For each step but the first: its batch, and its ms: own, since the step before, and busy."""
        self.gpu.timeline.advance()
        return [
            (
                step.batch,
                (step.work[-1].end_ns - max(step.began_ns, before.work[-1].end_ns)) / 1e6,
                (step.work[-1].end_ns - before.work[-1].end_ns) / 1e6,
                sum(work.end_ns - work.start_ns for work in step.work) / 1e6,
            )
            for before, step in pairwise(self.done)
        ]

    def first_step_ms(self):
        return (self.done[0].work[-1].end_ns - self.done[0].began_ns) / 1e6

    def _sleep(self, ms):
        if ms:
            self.gpu.clock.sleep(ms * 1e6)


def rank_of(server, batch):
    return {"number": server.rank, "world_size": server.ranks, "tp": server.rank}


def describe(server, batch):
    return {"stage": batch.stage, "batch_size": batch.size, "tokens": batch.tokens}


def never(*args):
    return False
