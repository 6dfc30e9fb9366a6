"""Entering and leaving the scopes of a wrapped call."""

from collections.abc import Callable, Sequence
from typing import Any

from gpuprof_auto.inside.core.conditions import ALWAYS, PROFILING
from gpuprof_auto.inside.core.twin import rings
from gpuprof_auto.inside.core.twin.shield import entry_point, shield
from gpuprof_auto.inside.threads import get_ident

conditions = ALWAYS
profiler_namespace: dict[str, Any] = {"_is_profiler_enabled": False}
_dynamo_frame_hook: Callable[[], object] = bool  # which says False, until torch arrives


class Scope:
    """What happens around a call. Its functions are shielded, and do not run inside a compiled call."""

    code: int  # of its span's name in the log, or -1
    ring: int
    when: int  # the conditions, of which one must hold for `hook` and `begin` to run
    hook: Callable[..., Any] | None  # gets the call's arguments; an answer of None or False ends the matter
    begin: Callable[..., Any] | None  # gets that answer, or else the arguments, and returns a token
    end: Callable[[Any], object] | None  # gets the token, unless that is None
    fail: Callable[[Exception], object]  # gets what any of those raises


class Entered:
    __slots__ = ("parts", "thread")
    thread: int
    parts: list[tuple[Scope, Any, rings.OpenSpan | None]]

    @entry_point
    def leave(self, *exception: object) -> Any:
        """Returns the first token."""
        token = None
        shield.depth += 1
        try:
            while self.parts:
                scope, token, span = self.parts.pop()
                if span is not None:
                    rings.close_span(span)
                if token is not None and scope.end is not None:
                    try:
                        scope.end(token)
                    except Exception as error:
                        scope.fail(error)
            self.__class__ = Entered
        finally:
            shield.depth -= 1
            if not shield.depth:
                [*shield.due]
        return None if exception else token

    def __enter__(self) -> None:
        pass

    __exit__ = leave


class _NotYetLeft(Entered):
    """A signal handler may raise between `enter` and the wrapper's `try`."""

    __slots__ = ()

    def __del__(self) -> None:
        if self.thread == get_ident():  # else its thread did not come through a fork
            self.leave()


@entry_point
def enter(scopes: Sequence[Scope], frames: int, /, *args: Any, **kwargs: Any) -> Entered:
    """Outermost first. The native core keeps `frames` of the wrapper out of the recursion limit."""
    shield.depth += 1
    try:
        entered = _NotYetLeft()
        entered.parts, entered.thread = [], get_ident()
        enter_each(scopes, entered, not _dynamo_frame_hook(), args, kwargs)
    finally:
        shield.depth -= 1
        if not shield.depth:
            [*shield.due]
    return entered


def enter_each(scopes: Sequence[Scope], entered: Entered, may_call: bool, args: Any, kwargs: Any) -> None:
    holding = conditions | PROFILING * profiler_namespace["_is_profiler_enabled"]
    for scope in scopes:
        token = None
        if scope.when & holding and may_call:
            try:
                if scope.hook is None:
                    token = scope.begin(*args, **kwargs)  # type: ignore[misc]
                elif (token := scope.hook(*args, **kwargs)) is not None and scope.begin is not None:
                    token = None if token is False else scope.begin(token)
            except Exception as error:
                token = None
                scope.fail(error)
            holding = conditions | PROFILING * profiler_namespace["_is_profiler_enabled"]
        span = None if scope.code < 0 else rings.open_span(scope.ring, scope.code)
        entered.parts += ((scope, token, span),)


def set_condition(condition: int, is_true: bool) -> None:
    global conditions
    conditions = conditions | condition if is_true else conditions & ~condition


def holds(when: int) -> bool:
    return bool(when & (conditions | PROFILING * profiler_namespace["_is_profiler_enabled"]))


def watch_torch(namespace: dict[str, Any], frame_hook: Callable[[], object]) -> None:
    """`namespace` has the flag of torch's profiler. `frame_hook` answers inside a compiled call."""
    global profiler_namespace, _dynamo_frame_hook
    profiler_namespace, _dynamo_frame_hook = namespace, frame_hook
