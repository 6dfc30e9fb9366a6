"""What the commands share: the options that set variables, and the way that errors and news are shown."""

import functools
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside import progress
from gpuprof_auto.outside.streams import occupy_closed_streams, write_to_stderr
from gpuprof_auto.outside.tables import Table
from gpuprof_auto.settings.options import OPTIONS, Option, parse_setting

_Callback = TypeVar("_Callback", bound=Callable[..., Any])

UNFORESEEN = "unexpected: the input is damaged, or gpuprof has a bug"
HELP_FLAGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
JSON_FLAG = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
ANY_PATH = click.Path(path_type=Path, readable=False)  # our own messages say more
GRAPH_CAPTURES = click.option(
    "--graph-capture",
    "graph_captures",
    metavar="FILE",
    type=ANY_PATH,
    multiple=True,
    help="A trace of a graph's capture, to name the kernels that replay it. Repeatable.",
)
PATHS = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=ANY_PATH)


class Command(click.Command):
    """Turns bad input into one line and exit status 2."""

    def invoke(self, ctx: click.Context) -> Any:
        occupy_closed_streams()
        try:
            return super().invoke(ctx)
        except InputError as error:
            say(f"error: {error}")
        except OSError as error:
            name = error.filename2 or error.filename  # of a rename, the target
            say(f"error: {name}: {error.strerror}" if name else f"error: {error}")
        except Exception as error:
            if sys.flags.dev_mode or isinstance(
                error, click.ClickException | click.Abort | click.exceptions.Exit
            ):
                raise
            say(f"error: {UNFORESEEN} ({type(error).__name__}: {error}); PYTHONDEVMODE=1 shows where")
        raise SystemExit(2)


def keep_libraries_light() -> None:
    """NumPy and Arrow read these variables as they load."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # we never use them, and they spin as they start
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own keeps 40 MB of freed memory


@contextmanager
def long_work() -> Iterator[None]:
    """Import NumPy and Arrow within this block."""
    keep_libraries_light()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that unfinished files are removed
    with progress.shown():
        yield


def printable(text: str) -> str:
    """Names from programs and files may hold control characters; a terminal must not act on them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    write_to_stderr(f"gpuprof: {printable(message)}\n")


def say_lines(lines: Iterable[str]) -> None:
    say("\n".join(lines))


def warn_of(problems: Iterable[str]) -> None:
    for problem in problems:
        _warn_once(problem)


@functools.cache
def _warn_once(problem: str) -> None:
    say(f"warning: {problem}")


def as_text(parts: Iterable[str | Table], most_rows: int = 1024) -> str:
    """Tables without rows are left out."""
    texts = (
        f"\n{p.as_text(most_rows)}\n" if isinstance(p, Table) else p for p in parts if getattr(p, "rows", p)
    )
    return "\n".join(texts).replace("\n\n\n", "\n\n").strip("\n")


def show(parts: Iterable[str | Table], most_rows: int = 1024) -> None:
    click.echo(printable(as_text(parts, most_rows)))


def print_json(result: object, **more: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(result) | msgspec.to_builtins(more), indent=2))


def options_for(options: Sequence[Option]) -> Callable[[_Callback], _Callback]:
    def add_options(callback: _Callback) -> _Callback:
        for option in reversed([option for option in options if option.flags]):
            kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True}
            text = f"{option.help} [{option.variable}{'' if option.metavar else f'={option.switch_value}'}]"
            add = click.option(*option.flags, option.field, multiple=option.repeatable, help=text, **kind)
            callback = add(callback)
        return callback

    return add_options


def variables_of(flags: dict[str, Any]) -> dict[str, str]:
    """The variable of each flag that was given."""
    variables = {}
    for option in OPTIONS:
        value = flags.get(option.field)
        if value in (None, False, ()):
            continue
        text = option.switch_value if value is True else value if isinstance(value, str) else ",".join(value)
        if not text.strip():
            raise InputError(f"{option.flags[-1]} is empty: expected {option.metavar}")
        parse_setting(option.flags[-1], text, option.parse)
        variables[option.variable] = text
    return variables


def environment_with(flags: dict[str, Any]) -> dict[str, str]:
    environ = dict(os.environ)
    if b"LC_CTYPE=" not in Path("/proc/self/environ").read_bytes():
        environ.pop("LC_CTYPE", None)  # Python sets it for itself in the C locale
    return environ | variables_of(flags)
