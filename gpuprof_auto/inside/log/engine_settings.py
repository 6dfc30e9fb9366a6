"""The engine's own settings, for `gpuprof diff`. Text may be a secret or a path, so little is kept."""

import re
from collections.abc import Mapping
from enum import Enum

from gpuprof_auto.rundir.records import EngineSettings

_NAME = re.compile(r"(?=.{1,80}$)[a-z]\w*(\.[a-z]\w*)*")
_PRIVATE = re.compile(r"key|secret|pass|auth|cred|token(?!s|izer)")
_OF_ONE_START = re.compile(r"(^|[._])(port|seed|(?<!lora_)rank|rank_local|index|id|pid|time)$")
_CHOICE = re.compile(r"(backend|dtype|policy|mode|quantization|algorithm|method|device|format|type|impl)$")
_WORD = re.compile(r"[\w.-]{1,32}")
_MOST_SETTINGS = 2000


def describe_settings(settings: Mapping[str, object]) -> EngineSettings:
    kept = {}
    for name, value in list(settings.items())[:_MOST_SETTINGS]:
        is_wanted = _NAME.fullmatch(name) and not _PRIVATE.search(name) and not _OF_ONE_START.search(name)
        if is_wanted and (text := _as_text(name, value)):
            kept[name] = text
    return EngineSettings(kept)


def _as_text(name: str, value: object) -> str | None:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, int | float):
        return str(value)
    is_a_choice = _CHOICE.search(name) and (isinstance(value, str) or type(value).__name__ == "dtype")
    return str(value) if is_a_choice and _WORD.fullmatch(str(value)) else None
