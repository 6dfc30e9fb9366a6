"""Simulated runs whose ranks have GPUs with samples."""

import fcntl
import time
from contextlib import contextmanager

import numpy as np

from gpuprof_auto.outside.health.samples import Sample, save_sample
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import DeviceFound, ModelFound, encode
from tests.support.nvml import uuid_of
from tests.support.simulated_logs import CHRISTMAS_NS, Log

_CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 1024, "num_attention_heads": 8}
_CONFIG |= {"intermediate_size": 4096, "vocab_size": 1000}


def folder_of(run, rank):
    (folder,) = run.glob(f"processes/*-{1000 + rank}")
    return folder


def add_samples(run, rank, mhz, reasons=0, errors=0, start_ns=CHRISTMAS_NS):
    """One a second. Each is one value, or one for each sample."""
    with (folder_of(run, rank) / "journal.jsonl").open("ab") as journal:
        journal.write(encode(DeviceFound(uuid_of(rank), is_amd=False)))
    for second, values in enumerate(
        zip(*(a.tolist() for a in np.broadcast_arrays(mhz, reasons, errors)), strict=True)
    ):
        sample = Sample(start_ns + second * 10**9 + 1, values[0], 1980, values[1], 88, 600, 0, values[2])
        save_sample(RunDirectory(run), uuid_of(rank), sample)


@contextmanager
def live_run_with_gpus(run):
    """Its steps began two minutes ago, and this process holds its lock."""
    start_ns = time.time_ns() - 130 * 10**9
    Log(np.full(10_000, 9.5), device=9).write(run, start_ns=start_ns)
    add_samples(run, 0, np.full(130, 1980), start_ns=start_ns)
    with (folder_of(run, 0) / "journal.jsonl").open("ab") as journal:
        journal.write(encode(ModelFound(_CONFIG, "bfloat16", "bfloat16", None, 67_108_864, 0, "NVIDIA H200")))
    with (folder_of(run, 0) / "alive").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield run
