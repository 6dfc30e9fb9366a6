"""The traces of a job on the GPU double, with the fault that was put into it."""

from dataclasses import dataclass, replace
from itertools import zip_longest

import msgspec
import numpy as np

from tests.support.gpu_double.cuda import Gpu, Kernel, SimulatedClock
from tests.support.gpu_double.server import (
    ALL_REDUCE,
    ATTENTION,
    BACKLOG_STEPS,
    GEMM,
    LOOPS,
    SYNC,
    Batch,
    Server,
)
from tests.support.gpu_double.timeline import Timeline
from tests.support.traces import event

KNOWN = (ALL_REDUCE, "EpDispatchIntraNodeKernel_bf16", "void mooncake::combine<7168>(void*)")
UNKNOWN = ("swap_rows_kernel", "void moe::shuffle_tokens<8>(int*)", "gemm_rs_sm90_kernel")
FUSED = ("void deep_gemm::sm100_fp8_fp4_mega_moe_impl<8>(void*)", "fused_expert_mlp_kernel")
LAYER = {"rms_norm_kernel": 0.05, GEMM: 0.3, "index_rows": 0.05, ATTENTION: 0.25, "cutlass_gemm_tn": 0.35}

# What a tracer loses: all at first, one launch's kernels here and there, replays, or the end of each replay.
AT_FIRST, SCATTERED, REPLAYS, ENDS_OF_REPLAYS = LOSSES = "at first", "scattered", "replays", "ends of replays"


@dataclass(frozen=True)
class Job:
    """Times are in ms. A slow host is as late as it takes to make the steps longer by `slowdown`."""

    ranks: int = 2
    steps: int = 20
    layers: int = 4
    loop: str = SYNC
    is_graph: bool = False
    kernels: float = 8
    launches: float = 2
    schedule: float = 0.5
    later_load: float = 1
    exchange: str = ALL_REDUCE
    last_exchange: str | None = None
    starts_early: bool = False
    shares_clock: bool = False
    noise: float = 1
    loss: str | None = None
    losing_ranks: tuple = (0,)
    slow_rank: int = 1
    cause: str | None = None  # host or device
    slowdown: float = 0.2
    late_in: str = "schedule"  # or forward, or launches
    head_start: float = 0  # of the other ranks over `slow_rank`
    seed: int = 0

    @classmethod
    def drawn(cls, seed):
        random = np.random.default_rng(seed)

        def one_of(*choices):
            return choices[random.integers(len(choices))]

        ranks, kernels, is_graph = int(random.integers(2, 9)), random.uniform(4, 30), one_of(False, True)
        return cls(
            ranks=ranks,
            steps=int(random.integers(20, 33)),
            layers=int(random.integers(3, 9)),
            loop=one_of(*LOOPS),
            is_graph=is_graph,
            kernels=kernels,
            launches=kernels * (random.uniform(0.01, 0.1) if is_graph else random.uniform(0.1, 1.5)),
            schedule=kernels * random.uniform(0.02, 0.3),
            later_load=one_of(1, random.uniform(0.5, 2)),
            exchange=one_of(*KNOWN, *UNKNOWN, *FUSED),
            last_exchange=one_of(None, ALL_REDUCE),
            starts_early=one_of(False, True),
            shares_clock=one_of(False, True),
            loss=one_of(*LOSSES[: 4 if is_graph else 2]) if random.random() < 0.25 else None,
            losing_ranks=one_of(tuple(range(ranks)), (int(random.integers(ranks)),)),
            slow_rank=int(random.integers(ranks)),
            cause=one_of(None, "host", "device"),
            slowdown=one_of(0.1, 0.1, 0.15, 0.25, 0.5),
            late_in=one_of("schedule", "forward", "launches"),
            seed=seed,
        )

    @property
    def truth(self):
        return [(self.slow_rank, self.cause)] if self.cause else []

    def _run(self, delays, random):
        timeline = Timeline(self.ranks)
        slowness = 1 + self.noise * random.uniform(-0.015, 0.015, self.ranks)
        slowness[self.slow_rank] *= 1 + self.slowdown * (self.cause == "device")
        gpus = [Gpu(timeline, rank, SimulatedClock()) for rank in range(self.ranks)]
        gpus[self.slow_rank].clock.sleep(self.head_start * 1e6)
        servers = [_Rank(self, gpu, slowness, delays, random) for gpu in gpus]
        for _ in zip_longest(*(server.serve() for server in servers)):
            pass
        return servers

    def _delay(self, load):
        """A busy GPU hides part of it, so it is found by trial, on two ranks without noise."""
        trial = replace(self, ranks=2, slow_rank=1, steps=BACKLOG_STEPS + 2, noise=0, later_load=1)
        trial = replace(trial, kernels=self.kernels * load)

        def step_ms(delay):
            server, _ = trial._run({1: delay}, np.random.default_rng(0))
            return np.mean([since_last for _, _, since_last, _ in server.truth()[1:]])

        wanted = (1 + self.slowdown) * step_ms(0)
        least, most = 0, wanted
        for _ in range(8):
            middle = (least + most) / 2
            least, most = (middle, most) if step_ms(middle) < wanted else (least, middle)
        return most

    def write(self, folder):
        """Sound GPUs differ by up to 3%, and a clock of its own is up to 10 ppm off."""
        delays = {load: self._delay(load) for load in {1, self.later_load} if self.cause == "host"}
        servers = self._run(delays, random := np.random.default_rng([self.seed, 1]))
        folder.mkdir(parents=True, exist_ok=True)
        for server in servers:
            events = server.events()
            zero_us, pace = random.uniform(1e6, 1e9), 1 + self.noise * random.uniform(-1e-5, 1e-5)
            for one in () if self.shares_clock else events:
                one["ts"], one["dur"] = zero_us + one["ts"] * pace, one["dur"] * pace
            document = {
                "distributedInfo": {"rank": server.rank, "world_size": self.ranks},
                "traceEvents": events,
            }
            (folder / f"id-TP-{server.rank}-DECODE.trace.json").write_bytes(msgspec.json.encode(document))
        return folder


class _Rank(Server):
    def __init__(self, job, gpu, slowness, delays, random):
        self.job, self.random, self.spans, self.slowest = job, random, [], slowness.max()
        gpu.starts_early, self.loses = job.starts_early, job.loss if gpu.rank in job.losing_ranks else None
        gpu.loses_graph_kernels = self.loses == REPLAYS
        batches = [self._batch(step, gpu.rank, delays) for step in range(job.steps)]
        super().__init__(gpu, batches, job.loop, slowness[gpu.rank], job.exchange)

    def _batch(self, step, rank, delays):
        """One step in twenty has a hiccup on some host."""
        job, random = self.job, self.random
        load = job.later_load if 2 * step >= job.steps else 1
        kernels, size = job.kernels * load, round(32 * load)
        launches, schedule = job.launches * self._jitter(0.02), job.schedule * self._jitter(0.1)
        schedule += job.noise * kernels * random.random() * (random.random() < 0.05 / job.ranks)
        batch = Batch(kernels, launches, schedule, size=size, tokens=size, is_graph=job.is_graph)
        if (rank, "host") not in job.truth:
            return batch
        if job.late_in == "launches":
            return replace(batch, launches=launches + delays[load])
        return replace(batch, delays={(rank, job.late_in): delays[load]})

    def schedule(self, batch):
        self._in_span("schedule", super().schedule, batch)

    def run_batch(self, batch):
        return self._in_span(f"step[DECODE bs={batch.size}]", super().run_batch, batch)

    def forward(self, batch):
        job, kernels = self.job, []
        layer_ns, fused = batch.kernels * 1e6 / job.layers, 0.5 * (job.exchange in FUSED)
        own_ns = layer_ns * (1 - fused) * self.slowness * self._jitter(0.01)
        for _ in range(job.layers):
            kernels += [
                Kernel(name, int(own_ns * share * self._jitter(0.03))) for name, share in LAYER.items()
            ]
            kernels += [
                Kernel(job.exchange, 20_000 + int(layer_ns * fused * self.slowest), is_collective=True)
            ]
        kernels += [Kernel(job.last_exchange, 20_000, is_collective=True)] if job.last_exchange else []
        kernels += [Kernel("argmax_kernel", 10_000)]
        self.gpu.clock.sleep(1e6 * batch.delays.get((self.rank, "forward"), 0))
        if batch.is_graph:
            self.replay(kernels, batch)
        else:
            for kernel in kernels:
                self.gpu.launch(kernel, batch.launches * 1e6 / len(kernels))

    def events(self):
        """On the double a collective ends at one instant on all ranks; here, within 5 us."""
        events = self.gpu.trace(0, self.gpu.clock.now_ns(), 0, 100, 100)
        kernels = [one for one in events if one["cat"] == "kernel"]
        for kernel in kernels:
            if kernel["name"] in (self.exchange, self.job.last_exchange):
                kernel["dur"] -= self.job.noise * self.random.uniform(0, 5)
        return [*self.spans, *(one for one in events if one["cat"] != "kernel"), *self._kept(kernels)]

    def _kept(self, kernels):
        links = np.array([kernel["args"]["correlation"] for kernel in kernels])
        is_lost = np.zeros(len(kernels), bool)
        if self.loses == AT_FIRST:
            is_lost[: self.random.integers(1, 2 * len(kernels) // self.job.steps)] = True
        elif self.loses == SCATTERED:
            is_lost = links == self.random.choice(links)
        elif self.loses == ENDS_OF_REPLAYS:
            per_step = len(kernels) // self.job.steps
            is_lost = np.arange(len(kernels)) % per_step >= 0.7 * per_step
        return [kernel for kernel, lost in zip(kernels, is_lost, strict=True) if not lost]

    def _in_span(self, name, function, batch):
        began_ns = self.gpu.clock.now_ns()
        result = function(batch)
        length_ns = self.gpu.clock.now_ns() - began_ns
        self.spans.append(event(name, began_ns / 1000, length_ns / 1000, "user_annotation", 100, 100))
        return result

    def _jitter(self, sigma):
        return self.random.lognormal(0, sigma * self.job.noise)
