"""A program of several replicas, each of which gets into a trouble of its own after twenty steps.

Their ranks meet in gloo's collectives, or on the GPU double. They are forked, so that torch is imported once.
"""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from tests.support.gpu_double.cuda import Gpu, Kernel
from tests.support.gpu_double.in_torch import install
from tests.support.gpu_double.server import Batch, Server
from tests.support.gpu_double.timeline import SharedTimeline

STEPS, FOR_GOOD_S = 20, 600

me = SimpleNamespace()


def rank_of(*args, **kwargs):
    return {
        "number": me.first_rank + me.rank,
        "world_size": me.world_size,
        "tp": me.rank,
        "dp": me.replica,
        "shares_collectives": False,
    }


def describe(number, stage="decode", tokens=4):
    return {"stage": stage, "batch_size": 4, "tokens": tokens}


def wait_for_a_lock():
    while not Path("released").exists():
        time.sleep(0.1)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(FOR_GOOD_S)


def die():
    if not os.fork():  # it keeps the sockets open, so that the peers hear nothing, as under NCCL
        time.sleep(FOR_GOOD_S)
    os.kill(os.getpid(), signal.SIGKILL)


def launch_an_endless_kernel():
    with me.server.gpu.stream(me.server.stream):
        me.server.gpu.launch(Kernel("endless", FOR_GOOD_S * 10**9))


def compile_for_long():
    torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: time.sleep(FOR_GOOD_S))(torch.ones(1))


def load_weights():
    time.sleep(FOR_GOOD_S)


def give_memory_up():
    pass


def sleep_until_woken():
    give_memory_up()
    time.sleep(FOR_GOOD_S)


TROUBLES = {
    "blocked": wait_for_a_lock,
    "all_stuck": wait_for_a_lock,
    "gil": hold_the_gil,
    "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "dead": die,
    "collective_mismatch": dist.barrier,
    "gpu": launch_an_endless_kernel,
    "compilation": compile_for_long,
    "weight load": lambda: load_weights(),  # as it is once it has been probed
    "asleep": sleep_until_woken,
    "long prefill": lambda: time.sleep(FOR_GOOD_S),
}


def reach(place, number):
    is_culprit = me.rank == me.culprit or me.trouble == "all_stuck"
    if number == STEPS and place == me.place and is_culprit and me.trouble in TROUBLES:
        Path(f"began-{me.replica}").write_text(str(time.time()))
        TROUBLES[me.trouble]()


def schedule(number):
    reach("between", number)
    if number == STEPS and me.trouble == "idle" and me.rank == 0:
        time.sleep(FOR_GOOD_S)  # for a request, without saying so
    if me.trouble == "idle":
        dist.broadcast(torch.ones(1), 0)


def step(number, stage="decode", tokens=4):
    for place in ("early", "late"):
        time.sleep(0.005)
        reach(place, number)
        if me.call == "async":
            dist.all_reduce(torch.ones(8), async_op=True).wait()
        elif me.call == "functional":  # as compiled code does: no frame says that it is a collective
            functional.wait_tensor(functional.all_reduce(torch.ones(8), "sum", dist.group.WORLD))
        else:
            dist.all_reduce(torch.ones(8))


def serve_on_gloo(folder):
    dist.init_process_group("gloo", f"file://{folder.absolute()}/store", rank=me.rank, world_size=me.ranks)
    rank_is_known()
    step(0, stage="prefill", tokens=16)
    for number in range(1, 10**9):
        schedule(number)
        is_long = me.trouble == "long prefill" and number == STEPS
        step(number, **({"stage": "prefill", "tokens": 8000} if is_long else {}))
        time.sleep(0.1 * (number > STEPS))


class TroubledServer(Server):
    def schedule(self, batch):
        reach("between", len(self.done) + 1)
        super().schedule(batch)

    def forward(self, batch):
        reach("early", len(self.done) + 1)
        super().forward(batch)

    def replay(self, kernels, batch):
        super().replay(kernels, batch)
        reach("late", len(self.done) + 1)


def serve_on_the_double(folder):
    gpu = install(gpu=Gpu(SharedTimeline(me.ranks, me.rank, folder), me.rank))
    gpu.clock.wait_for_other_ranks = lambda: time.sleep(0.02)
    rank_is_known()
    me.server = TroubledServer(gpu, [Batch(5, is_graph=True)] * 100, me.loop)
    for _ in me.server.serve():
        pass


def rank_is_known():
    pass


def main(cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if any(case["trouble"] == "compilation" for case in cases):
        import torch._dynamo  # noqa: F401 - once, and not within a step
    first_rank, world_size = 0, sum(case["ranks"] for case in cases)
    for replica, case in enumerate(cases):
        (folder := Path(f"replica-{replica}")).mkdir()
        for rank in range(case["ranks"]):
            if not os.fork():
                vars(me).update(
                    case, rank=rank, replica=replica, first_rank=first_rank, world_size=world_size
                )
                (serve_on_gloo if me.loop == "gloo" else serve_on_the_double)(folder)
                os._exit(0)
        first_rank += case["ranks"]
    sys.stdin.read()


if __name__ == "__main__":
    from tests.support import hanging_groups

    hanging_groups.main(json.loads(sys.argv[1]))
