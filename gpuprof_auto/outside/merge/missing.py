"""Which ranks a set of traces lacks."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from gpuprof_auto.outside.traces.identity import TraceIdentity
from gpuprof_auto.outside.words import name_ranks

_LARGEST_GRID = 10**5


def missing_ranks(identities: list[TraceIdentity]) -> Iterator[str]:
    captures = defaultdict(list)
    for identity in identities:
        captures[identity.capture].append(identity)
    for capture, alike in captures.items():
        if missing := _by_world_size(alike) or _by_gaps(alike):
            yield f"{capture} is missing {missing}" if capture and len(captures) > 1 else f"missing {missing}"


def _by_world_size(identities: list[TraceIdentity]) -> str:
    known = [identity for identity in identities if identity.number is not None]
    # SGLang's data-parallel replicas are each a world of their own.
    has_replicas = len({(o.number, o.axes.get("DP")) for o in known}) > len({o.number for o in known})
    worlds = defaultdict(list)
    for identity in known:
        worlds[identity.axes.get("DP") if has_replicas else None].append(identity)
    phrases = []
    for replica, members in worlds.items():
        size = max(identity.world_size or (identity.number or 0) + 1 for identity in members)
        if absent := set(range(min(size, _LARGEST_GRID))) - {identity.number for identity in members}:
            world = "" if replica is None else f" in DP-{replica}"
            phrases.append(f"{name_ranks(absent)} of {size}{world}")
    return ", ".join(phrases)


def _by_gaps(identities: list[TraceIdentity]) -> str:
    """Holes in the grid that the names span. DP and EP ranks may be shares of the TP ranks."""
    named = [identity.axes for identity in identities if "TP" in identity.axes]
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
