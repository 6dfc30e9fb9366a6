"""What to do next. Advice says RUN for the input, until `with_commands` makes it fit to paste."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.runs.job_ranks import absent_ranks
from gpuprof_auto.outside.words import name_ranks

_WithNextStep = TypeVar("_WithNextStep", bound=Any)

AFTER_STALLS = {
    "gc": "Call gc.freeze() once the server is warm, or raise the thresholds with gc.set_threshold().",
    "compile": "Warm these shapes up before taking traffic; TORCH_LOGS=recompiles says why torch compiles.",
    "cpu_starved": "See what else runs on its cores, and check the container's CPU limit.",
    "prefill": "Use smaller prefill chunks, mix them with decode, or serve prefill from other GPUs.",
    "stopped": "Find out what stopped it: a signal, a debugger, or the freezing of its container.",
    "cache_full": "Give the KV cache more memory, or admit fewer or shorter requests.",
    "waiting": "See which rank began it: gpuprof ranks RUN",
    "unknown": "If it recurs, capture the steps after it: gpuprof capture RUN any:3:slower=2x",
    "hang": "See which rank the others wait for: gpuprof status RUN",
}


def with_commands(results: Iterable[_WithNextStep], sources: Sources) -> list[_WithNextStep]:
    """Only a live run can be asked for a capture, and only a job that lacks ranks needs more folders."""
    live = [run.directory for run in sources.runs if not all(process.had_ended for _, process in run.workers)]
    paths, absent = shlex.join(map(str, sources.paths)), absent_ranks(sources.ranks)

    def command(found: re.Match[str]) -> str:
        if window := found["window"]:
            captures = " & ".join(run.command("capture", window) for run in live)
            return captures or f"run it again under gpuprof-run --capture {window}"
        more = (
            f" (add the folders that hold {name_ranks(absent)})"
            if absent and found["name"] != "report"
            else ""
        )
        return f"gpuprof {found['name']} {paths}{found['options']}{more}"

    pattern = re.compile(
        r"gpuprof (?:capture RUN (?P<window>\S+)|(?P<name>\w+) RUN\b(?P<options>(?: --.*)?))"
    )
    return [
        replace(one, next_step=pattern.sub(command, one.next_step)) if one.next_step else one
        for one in results
    ]
