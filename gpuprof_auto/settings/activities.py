"""What can be recorded, and what cannot be recorded together."""

from collections.abc import Mapping

from gpuprof_auto.errors import InputError
from gpuprof_auto.settings.values import parse_choices

ACTIVITIES = ("CPU", "GPU", "MEM", "RPD", "CUDA_PROFILER")
_GPU_TRACERS = ("GPU", "RPD", "CUDA_PROFILER")


def parse_activities(text: str) -> frozenset[str]:
    chosen = parse_choices(text, ACTIVITIES)
    if len(rivals := [activity for activity in _GPU_TRACERS if activity in chosen]) > 1:
        raise InputError(
            f"{' and '.join(rivals)} cannot be combined: a GPU's driver serves one tracer at a time"
        )
    return chosen


def is_under_nsys(environ: Mapping[str, str]) -> bool:
    return "NSYS_PROFILING_SESSION_ID" in environ


def activities_under_nsys(chosen: frozenset[str] | None, was_asked_for: bool) -> frozenset[str]:
    """CUPTI refuses a second tool, so torch's profiler stays off."""
    refused = sorted((chosen or frozenset()) - {"MEM", "CUDA_PROFILER"})
    if refused and was_asked_for:
        raise InputError(
            f"--nsys cannot be combined with {', '.join(refused)}: under Nsight Systems no other"
            " tracer can run. Leave --activities out, or give MEM"
        )
    return (chosen or frozenset()).difference(refused) | {"CUDA_PROFILER"}
