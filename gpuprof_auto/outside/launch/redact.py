"""The command as run.json records it. Any argument may be a key or a prompt, so few are kept."""

import os
import re
from collections.abc import Sequence

HIDDEN = "***"

_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]{1,2}")
_NUMBER = re.compile(r"\d{1,7}(\.\d+)?")
_NAME = re.compile(r"[\w./+-]{1,200}")
_SUBCOMMANDS = ("run", "serve", "bench", "launch", "exec")
_SECRET_FLAG = re.compile(
    r"key|token(?!s|izer)|secret|pass|auth|credential|prompt(?!s)|text(?!-len)|message|query"
)
_HARMLESS_FLAG = re.compile(
    r"^-m$|(model|path|backend|dtype|device|format|quantization|algorithm|mode|policy)$"
)


def redact_command(command: Sequence[str]) -> list[str]:
    """Keeps the program, flags, numbers, existing paths and the values of flags known to be harmless."""
    kept, flag = [command[0]], ""
    for argument in command[1:]:
        name, has_value, value = argument.partition("=")
        if _FLAG.fullmatch(name):
            kept.append(f"{name}={_value(name, value)}" if has_value else name)
            flag = "" if has_value else name
        else:
            kept.append(_value(flag, argument))
            flag = flag if _SECRET_FLAG.search(flag.lower()) else ""  # --api-key may take several
    return kept


def _value(flag: str, value: str) -> str:
    flag = flag.lower()
    if _SECRET_FLAG.search(flag):
        return HIDDEN
    is_harmless = (
        _NUMBER.fullmatch(value)
        or value in _SUBCOMMANDS
        or (_HARMLESS_FLAG.search(flag) and _NAME.fullmatch(value))
        or os.path.exists(value)  # noqa: PTH110 - Path.exists raises for a name that is too long
    )
    return value if is_harmless else HIDDEN
