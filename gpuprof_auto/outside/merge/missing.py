"""Which ranks a set of traces lacks."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from gpuprof_auto.outside.traces.origin import Origin
from gpuprof_auto.outside.words import name_ranks

_LARGEST_GRID = 10**5


def missing_ranks(origins: list[Origin]) -> Iterator[str]:
    captures = defaultdict(list)
    for origin in origins:
        captures[origin.capture].append(origin)
    for capture, alike in captures.items():
        if missing := _by_world_size(alike) or _by_gaps(alike):
            yield f"{capture} is missing {missing}" if capture and len(captures) > 1 else f"missing {missing}"


def _by_world_size(origins: list[Origin]) -> str:
    known = [origin for origin in origins if origin.number is not None]
    # SGLang's data-parallel replicas are each a world of their own.
    has_replicas = len({(o.number, o.axes.get("DP")) for o in known}) > len({o.number for o in known})
    worlds = defaultdict(list)
    for origin in known:
        worlds[origin.axes.get("DP") if has_replicas else None].append(origin)
    phrases = []
    for replica, members in worlds.items():
        size = max(origin.world_size or (origin.number or 0) + 1 for origin in members)
        if absent := set(range(min(size, _LARGEST_GRID))) - {origin.number for origin in members}:
            world = "" if replica is None else f" in DP-{replica}"
            phrases.append(f"{name_ranks(absent)} of {size}{world}")
    return ", ".join(phrases)


def _by_gaps(origins: list[Origin]) -> str:
    """Holes in the grid that the names span. DP and EP ranks may be shares of the TP ranks."""
    named = [origin.axes for origin in origins if "TP" in origin.axes]
    if not named:
        return ""
    phrases = []
    tp, dp, pp = (range(max(axes.get(axis, 0) for axes in named) + 1) for axis in ("TP", "DP", "PP"))
    if len(tp) * len(dp) * len(pp) <= _LARGEST_GRID:
        seen = {(axes["TP"], axes.get("PP", 0)) for axes in named}
        phrases += [
            f"TP-{t}" + (f"-PP-{p}" if len(pp) > 1 else "") for p, t in product(pp, tp) if (t, p) not in seen
        ]
        phrases += [f"DP-{d}" for d in sorted(set(dp) - {axes.get("DP", 0) for axes in named})]
    return ", ".join(phrases[:16]) + (", ..." if len(phrases) > 16 else "")
