"""Parts of the programs that tests write."""

# A language model small enough to step in microseconds, and a hand-written loop over it.
TOKEN_LOOP = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(50, 16)
            self.head = torch.nn.Linear(16, 50)

        def forward(self, input_ids):
            return self.head(self.embed(input_ids).mean(1))

    torch.manual_seed(0)
    model = Model()

    def generate(new_tokens=8, batch=2, prompt=4):
        ids, tokens = torch.arange(batch * prompt).view(batch, prompt), []
        for _ in range(new_tokens):
            ids = model(input_ids=ids).argmax(-1, keepdim=True)
            tokens.append(ids.flatten().tolist())
        return tokens
"""

PREFILL = "step[EXTEND bs=2 toks=8]"
DECODE = "step[DECODE bs=2]"

# Prefill alone runs sin and decode alone cos, behind enough queued work that the GPU lags the host.
GPU_LOOP = """
    import torch

    weights = torch.randn(4096, 4096, device="cuda")

    def step(input_ids):
        product = weights @ weights
        return product.sin() if input_ids.shape[1] > 1 else product.cos()

    def generate(new_tokens):
        for length in [4] + [1] * new_tokens:
            result = step(torch.ones(2, length, dtype=torch.long))
        return result.sum().item()
"""

# Ranks on gloo, forked so that torch is imported once. The arguments: ranks, steps, the late rank, its delay.
GLOO_RANKS = """
    import os, random, sys, time
    import torch, torch.distributed as dist

    ranks, steps, late_rank, delay_ms = map(float, sys.argv[1:5])

    def schedule(rank):
        time.sleep(0.001 + delay_ms / 1000 * (rank == late_rank))

    def step(input_ids):
        for _ in range(2):
            time.sleep(0.008 * random.gauss(1, 0.02))
            dist.all_reduce(torch.ones(64, 64) @ torch.ones(64, 64))

    def work(rank):
        store = f"file://{os.environ['GPUPROF_DIR']}/store"
        dist.init_process_group("gloo", store, rank=rank, world_size=int(ranks))
        for _ in range(int(steps)):
            schedule(rank)
            step(torch.ones(4, 1))

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(work, nprocs=int(ranks), start_method="fork")
"""
GLOO_OPTIONS = "--step-function __main__:step=decode --span __main__:schedule"
