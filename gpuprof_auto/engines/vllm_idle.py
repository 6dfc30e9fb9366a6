"""What it means when a worker of vLLM gets a batch without requests. Only the scheduler knows."""

from typing import Any

from . import vllm_rank

_hears_of_waves = False  # the loop of a data-parallel engine is in this process


def mark_empty_batch(output: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """The mark is pickled with the batch, and so reaches workers in other processes."""
    if not output.total_num_scheduled_tokens and scheduler.has_unfinished_requests():
        # Running requests that are not scheduled are in flight: in a pipeline, or with asynchronous steps.
        output.gpuprof_idle = False if scheduler.running else "waiting"


def is_empty_batch(worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> bool | str:
    if scheduler_output.total_num_scheduled_tokens:
        return False
    answer: bool | str = getattr(scheduler_output, "gpuprof_idle", True)
    if vllm_rank.group is None:
        return answer
    return answer is True and may_end_wave()  # while another replica has work, dummy batches follow


def describe_dummy_batch(*args: Any, **kwargs: Any) -> dict[str, Any]:
    return {"stage": "other", "mode": "IDLE", "batch_size": 0, "tokens": 0, "group": vllm_rank.group}


def may_end_wave(*args: Any, **kwargs: Any) -> bool | str:
    """Nothing tells a worker in a process of its own that all replicas have run out of work."""
    return False if _hears_of_waves else "maybe"


def ends_wave(has_work: bool, *args: Any, **kwargs: Any) -> bool:
    global _hears_of_waves
    _hears_of_waves = True
    return not has_work and vllm_rank.group is not None  # which is None in an engine without a worker
