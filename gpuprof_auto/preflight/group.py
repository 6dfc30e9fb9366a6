"""Measuring all ranks of a job.

Results go through torch.distributed's store, which NCCL and gloo both have. A collective would hang on a rank
that never comes, and could not name it.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from importlib import import_module
from itertools import count
from typing import Any

from gpuprof_auto.errors import InputError
from gpuprof_auto.polling import wait_until
from gpuprof_auto.preflight.compare import THRESHOLD, Preflight, compare_ranks
from gpuprof_auto.preflight.measure import TIMEOUT_S, measure_rank, own_device_index
from gpuprof_auto.rundir.records import PreflightMeasured

_POLL_S = 0.1
_GRACE_S = 5

_calls = count()


def detect_slow_ranks(threshold: float = THRESHOLD, timeout_s: float = TIMEOUT_S) -> dict[str, Any]:
    """Benchmark every rank of the current process group. Call it on all of them.

    Each gets what `gpuprof preflight --json` prints, and the first logs a warning unless all is well. A rank
    that has no result after `timeout_s` is listed as missing.
    """
    if not 0 < threshold <= 1 or not timeout_s > 0:
        raise InputError("expected a threshold above 0 and up to 1, such as 0.9, and a timeout_s above 0")
    torch = import_module("torch")
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        return asdict(compare_ranks([measure_rank(0, 1, own_device_index(torch), timeout_s)], threshold))
    store, rank = distributed.distributed_c10d._get_default_store(), distributed.get_rank()
    result = _measure_all(store, rank, distributed.get_world_size(), threshold, timeout_s)
    if result.verdict != "healthy" and rank == result.ranks[0].rank:
        logging.getLogger("gpuprof_auto").warning("preflight: %s", "; ".join(result.sentences()))
    return asdict(result)


def measure_local_devices(
    threshold: float, timeout_s: float, report: Callable[[int, int], None]
) -> Preflight:
    """One after another, so that they do not share the host's bandwidth."""
    kind = import_module("gpuprof_auto.preflight.bench").accelerator_kind()
    devices = getattr(sys.modules["torch"], kind).device_count() if kind else 1
    measured = []
    for index in range(devices):
        report(index, devices)
        measured.append(measure_rank(index, devices, index, timeout_s))
    return compare_ranks(measured, threshold)


def measure_launched_ranks(rank: int, world_size: int, threshold: float, timeout_s: float) -> Preflight:
    """Under torchrun, or with its variables set by hand."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if not host or not port.isdecimal():
        raise InputError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT: use torchrun")
    is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store = import_module("torch.distributed").TCPStore(
            host, int(port), world_size, is_host, timedelta(seconds=timeout_s), wait_for_workers=False
        )
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        problem = "cannot listen" if is_host else "rank 0 never arrived"
        raise InputError(f"{problem} at {host}:{port}: {reason}") from None
    return _measure_all(store, rank, world_size, threshold, timeout_s)


def _measure_all(store: Any, rank: int, world_size: int, threshold: float, timeout_s: float) -> Preflight:
    prefix = f"gpuprof/preflight/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_calls)}"
    deadline = time.monotonic() + timeout_s + _GRACE_S  # a rank whose device hangs still gets to say so
    measured = {rank: measure_rank(rank, world_size, own_device_index(sys.modules["torch"]), timeout_s)}

    def has_all() -> bool:
        for other in set(range(world_size)) - measured.keys():
            if store.check([key := f"{prefix}/{other}"]):
                measured[other] = PreflightMeasured(**json.loads(store.get(key)))
        return len(measured) == world_size

    with suppress(RuntimeError):  # the store's host has gone, and the ranks not yet heard count as missing
        store.set(f"{prefix}/{rank}", json.dumps(asdict(measured[rank])))
        wait_until(has_all, deadline - time.monotonic(), _POLL_S)
        store.add(f"{prefix}/read", 1)
        if rank == 0:  # it may hold the store
            wait_until(lambda: store.add(f"{prefix}/read", 0) >= len(measured), _GRACE_S, _POLL_S)
    return compare_ranks(list(measured.values()), threshold)
