"""NVTX ranges. The nvtx package loads NumPy, so it is imported only when the first range is due."""

import functools
import importlib
import re
from typing import Any

from gpuprof_auto.inside.guard import describe_error
from gpuprof_auto.inside.journal import Journal

# NVTX keeps every distinct name for good, and names such as step[EXTEND bs=2 toks=57] never run out.
_MAX_EXACT_NAMES = 4096

_STAGE_COLORS = {
    "scheduler.recv_requests": "blue",
    "scheduler.process_input_requests": "purple",
    "scheduler.get_next_batch_to_run": "green",
    "scheduler.run_batch": "red",
    "scheduler.process_batch_result": "cyan",
}

_attributes: dict[tuple[str, str | int | None], object] = {}


def domain(journal: Journal) -> Any:
    """The default NVTX domain, or None if nothing would see its ranges."""
    try:
        return _domain()
    except Exception as error:
        journal.warn("nvtx-missing", f"NVTX ranges are off: pip install nvtx ({describe_error(error)})")
        return None


@functools.cache
def _domain() -> Any:
    nvtx = importlib.import_module("nvtx")
    # A tool is injected at start-up or never, and without one the package hands out a dummy.
    return nvtx.get_domain() if isinstance(nvtx.get_domain(), nvtx.Domain) else None


def attributes(name: str, color: str | int | None) -> object:
    """What `domain().push_range` takes."""
    if (name, color) not in _attributes and len(_attributes) >= _MAX_EXACT_NAMES:
        name = re.sub(r"\d+", "#", name)
        if (name, color) not in _attributes and len(_attributes) >= 2 * _MAX_EXACT_NAMES:
            name, color = "(too many span names)", None
    if (name, color) not in _attributes:
        shade = _STAGE_COLORS.get(name) if color is None else color
        _attributes[name, color] = _domain().get_event_attributes(name, shade)
    return _attributes[name, color]
