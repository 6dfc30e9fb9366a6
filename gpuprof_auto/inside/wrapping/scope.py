"""A scope: what happens around a call."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from gpuprof_auto.inside import core
from gpuprof_auto.inside.core.conditions import ALWAYS, NEVER
from gpuprof_auto.inside.core.names import NOT_LOGGED
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.rundir.step_log import SPANS

Function = Callable[..., Any]


class Extent(Enum):
    """How much of a call a scope covers. For a plain function, all but the last are the same."""

    CALL = auto()  # only the making of the generator or coroutine
    STRETCH = auto()  # each stretch between two yields or awaits, since spans nest per thread
    AWAITS = auto()  # through awaits, but not through yields
    YIELDS = auto()  # from first to last
    RESULT = auto()  # after the call, with its result as an extra first argument


class Scope(core.Scope):
    """`core.twin.scopes` says what the fields mean. The guard gets its errors, and then switches it off."""

    reads_arguments = True  # only a plain span does not
    replaces_result = False  # with its token; only the first of a call's RESULT scopes can

    def __init__(
        self,
        guard: Guard,
        begin: Function | None = None,
        end: Function | None = None,
        *,
        hook: Function | None = None,
        when: int = ALWAYS,
        extent: Extent = Extent.STRETCH,
        code: int = NOT_LOGGED,
        ring: int = SPANS,
    ) -> None:
        self.hook, self.begin, self.end, self.fail = hook, begin, end, guard.switch_off
        self.when, self.extent, self.code, self.ring = when, extent, code, ring
        guard.when_off.append(self.switch_off)

    def switch_off(self) -> None:
        self.when, self.code = NEVER, NOT_LOGGED

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle sends a function of __main__ by value, with the closure of our wrapper.
        return _inert_scope, ()


def _inert_scope() -> Scope:
    return Scope(Guard(Journal(), "a copied probe"), when=NEVER)
