"""Lists the public interface as the code has it, a name a line.

After adding to it: python -m tests.released.interface > tests/released/interface.txt
"""

import inspect
import typing

import msgspec.inspect as types

import gpuprof_auto
from gpuprof_auto.outside.cli.main import gpuprof
from gpuprof_auto.outside.cli.run import gpuprof_run
from gpuprof_auto.outside.diff.results import Diff
from gpuprof_auto.outside.doctor.checks import Check
from gpuprof_auto.outside.live.status import RankStatus, Status
from gpuprof_auto.outside.ranks.verdict import Verdict
from gpuprof_auto.outside.report.build import Report
from gpuprof_auto.outside.requests.answer import Requests
from gpuprof_auto.outside.runs.manifest import Manifest
from gpuprof_auto.preflight.compare import Preflight
from gpuprof_auto.settings import probe_table
from gpuprof_auto.settings.options import OPTIONS
from gpuprof_auto.settings.windows import Window

JSON = {
    "report": Report,
    "ranks": Verdict,
    "diff": Diff,
    "preflight": Preflight,
    "status.ranks[]": RankStatus,
    "status": Status,
    "requests": Requests,
    "doctor.checks[]": Check,
    "run.json": Manifest,
}


def keys_of(kind, path):
    if fields := getattr(kind, "fields", None):
        yield f"json {path}: {' '.join(field.encode_name for field in fields)}"
        for field in fields:
            yield from keys_of(field.type, f"{path}.{field.encode_name}")
    for attribute, suffix in (("item_type", "[]"), ("value_type", ".*")):
        if hasattr(kind, attribute):
            yield from keys_of(getattr(kind, attribute), path + suffix)
    for member in getattr(kind, "types", ()):
        yield from keys_of(member, path)


def arguments_of(function):
    """With its kind, position and default, since a caller may lean on each."""
    for place, (name, argument) in enumerate(inspect.signature(function).parameters.items()):
        default = "" if argument.default is argument.empty else f"={argument.default!r}"
        yield f"{'*' if argument.kind is argument.KEYWORD_ONLY else place}:{name}{default}"


def interface():
    for name, command in {"gpuprof-run": gpuprof_run, **gpuprof.commands}.items():
        yield f"command {name}: {' '.join(flag for option in command.params for flag in option.opts)}"
    variables = (name for option in OPTIONS for name in (option.variable, option.sglang_variable) if name)
    yield f"variables: {' '.join(variables)}"
    yield f"window keys: {' '.join(typing.get_type_hints(Window))}"
    yield f"probe table keys: {' '.join(probe_table._TABLE_KEYS | probe_table._PROBE_KEYS)}"
    for name in gpuprof_auto.__all__:
        yield f"python {name}: {' '.join(arguments_of(getattr(gpuprof_auto, name)))}"
    for path, kind in JSON.items():
        yield from keys_of(types.type_info(kind), path)


if __name__ == "__main__":
    print("\n".join(line.rstrip() for line in interface()))
