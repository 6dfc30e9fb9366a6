"""Hooks that make trouble in a real engine, when a file of that name lies in its working folder."""

import ctypes
import gc
import time
from pathlib import Path

import torch

_heap = []


def _takes(name):
    """Only one rank does."""
    try:
        Path(name).unlink()
    except FileNotFoundError:
        return False
    return True


def before_forward(runner, batch, *args, **kwargs):
    """A prompt costs what it would in a large model."""
    tokens = getattr(batch, "total_num_scheduled_tokens", None) or len(getattr(batch, "input_ids", ()))
    time.sleep(0.001 * tokens * (tokens > 16))
    if not _heap:
        _heap.extend([n] for n in range(2_000_000))
    if 0 < tokens <= 4 and _takes("collect"):
        gc.unfreeze()  # engines freeze what they have at start-up
        gc.collect()


def before_tokenizing(*args, **kwargs):
    if _takes("tokenize-slowly"):
        time.sleep(0.6)


def hang(*args, **kwargs):
    rank = torch.distributed.get_rank()
    while Path(f"blocked-{rank}").exists():
        time.sleep(0.05)
    if _takes(f"gil-{rank}"):
        ctypes.PyDLL(None).sleep(16)
