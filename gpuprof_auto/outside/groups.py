"""Grouping without sorting first, which itertools needs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Item = TypeVar("_Item")


def group_by(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    alike = defaultdict(list)
    for item in items:
        alike[key(item)].append(item)
    return list(alike.values())
