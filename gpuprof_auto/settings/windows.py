"""The grammar of capture windows: STAGE:STEPS[:KEY=VALUE]..., separated by commas."""

import re
from dataclasses import dataclass, fields
from typing import Any

from gpuprof_auto.errors import InputError
from gpuprof_auto.settings.values import split_list

STAGES = ("prefill", "decode", "mixed", "other")


@dataclass(frozen=True)
class Window:
    stage: str
    steps: int
    start_step: int = 1
    min_batch: int = 0
    min_tokens: int = 0
    repeat: int = 1
    max_seconds: float = 60
    max_pieces: int = 8
    slower: float | None = None
    max_pause: float = 5

    def __str__(self) -> str:
        keys = [
            f"{key}={value}{'x' if key == 'slower' else ''}"
            for key, default in _KEYS.items()
            if (value := getattr(self, key)) != default
        ]
        return ":".join([self.stage, str(self.steps), *keys])


_KEYS = {field.name: field.default for field in fields(Window)[2:]}
_MAY_BE_ZERO = ("start_step", "min_batch", "min_tokens")


def parse_windows(text: str) -> tuple[Window, ...]:
    return tuple(_parse_window(item) for item in split_list(text.lower()))


def _parse_window(text: str) -> Window:
    stage, *parts = text.split(":")
    if not parts:
        raise InputError(f"{text!r} is not STAGE:STEPS[:KEY=VALUE]..., such as prefill:2,decode:5")
    if stage not in (*STAGES, "any"):
        raise InputError(f"unknown stage {stage!r}: expected {', '.join(STAGES)} or any")
    keys: dict[str, Any] = {}
    for part in parts[1:]:
        key, _, value = part.partition("=")
        if key not in _KEYS:
            raise InputError(f"unknown key {key!r} in {text!r}: expected {', '.join(_KEYS)}")
        if key in keys:
            raise InputError(f"{key} is given twice in {text!r}")
        keys[key] = {"max_seconds": _seconds, "max_pause": _seconds, "slower": _factor}.get(key, _count)(
            key, value
        )
    return Window(stage, _count("STEPS", parts[0]), **keys)


def _count(name: str, text: str) -> int:
    lowest = 0 if name in _MAY_BE_ZERO else 1
    if not re.fullmatch(r"\d{1,15}", text) or int(text) < lowest:
        raise InputError(f"{name} must be a whole number from {lowest}, not {text!r}")
    return int(text)


def _seconds(name: str, text: str) -> float:
    if not re.fullmatch(r"\d{1,9}|\d{0,9}\.\d{1,3}", text) or not float(text):
        raise InputError(f"{name} must be a number above 0, such as 30 or 0.5, not {text!r}")
    return int(text) if text.isdigit() else float(text)


def _factor(name: str, text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d{1,3})?)[x\u00d7]?", text)) or float(match[1]) <= 1:
        raise InputError(f"{name} must be a factor above 1, such as 2x or 1.5x, not {text!r}")
    return int(match[1]) if match[1].isdigit() else float(match[1])
