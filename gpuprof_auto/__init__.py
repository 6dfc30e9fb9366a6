"""Profile an LLM server without changing its code.

The names in `__all__` are the whole Python interface. They load on first use, because this
package is imported at the start of every profiled process.
"""

from importlib import import_module

_HOMES = {
    "detect_slow_ranks": "preflight.group",
    "forward_nvtx_range": "inside.spans.manual",
    "instrument": "inside.session",
    "merge_traces": "outside.api",
    "operations_nvtx_range": "inside.spans.manual",
    "profile_method": "inside.spans.manual",
    "profile_range": "inside.spans.manual",
    "rpd_to_chrome_trace": "outside.api",
    "scheduler_nvtx_method": "inside.spans.manual",
    "uninstrument": "inside.session",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
