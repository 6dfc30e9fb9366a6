"""The tags of torch-memory-saver's regions, and whether their memory is backed up."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

Details = dict[str, str | bool]

_has_cpu_backup: dict[str, bool] = {}


def describe_region(
    saver: Any, tag: str = "default", enable_cpu_backup: bool = False, *args: Any, **kwargs: Any
) -> Details:
    _has_cpu_backup[str(tag)] = _has_cpu_backup.get(str(tag), False) or bool(enable_cpu_backup)
    return {"tag": str(tag), "cpu_backup": bool(enable_cpu_backup)}


def describe_tag(saver: Any, tag: str | None = None, *args: Any, **kwargs: Any) -> Details:
    if not tag:
        return {"tag": "all", "cpu_backup": any(_has_cpu_backup.values())}
    return {"tag": str(tag), "cpu_backup": _has_cpu_backup.get(str(tag), False)}


def preload_only_once(context: Any) -> AbstractContextManager[None] | None:
    """After --memory-saver, an engine that preloads it too would list it twice, which it refuses."""
    is_preloaded = "torch_memory_saver" in os.environ.get("LD_PRELOAD", "")
    was_asked = os.environ.get("GPUPROF_MEMORY_SAVER", "").strip().lower() in ("1", "true", "yes", "y", "on")
    return nullcontext() if is_preloaded and was_asked else None
