"""Mending the JSON that profilers really write. Kineto, for one, does not escape quotes in names."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

# Takes control characters in strings, and NaN and Infinity as null.
LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda _: None)

_NAME = re.compile(
    r'("name"\s*:\s*")(.*?)("\s*(?:,\s*"(?:ph|cat|pid|tid|ts|dur|id|args)"\s*:|\}\s*\}?\Z))', re.S
)
_TEXT_VALUE = re.compile(r'("\s*:\s*")(.{0,4096}?)("(?=\s*(?:,\s*"[\w ()/]{1,64}"\s*:|\})))', re.S)
_ESCAPE_OR_BARE = re.compile(r'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|["\\]')
_ARGS = re.compile(r',\s*"args"\s*:\s*\{.*', re.S)
_TEXT_KEYS = ("name", "cat", "ph")
_LARGEST_MENDED = 1 << 16


def versions(event: str) -> Iterator[tuple[str | None, str]]:
    """The event as it is, and then ever bolder repairs of it, each with its description."""
    yield None, event
    yield from _normalised("events with invalid values mended: {}", event)
    if len(event) < _LARGEST_MENDED:
        with_name = _NAME.sub(_escape, event, count=1)
        quotes = "events with bare quotes or backslashes mended: {}"
        yield from _normalised(quotes, with_name)
        yield from _normalised(quotes, _TEXT_VALUE.sub(_escape, with_name))
        if event.count("{") == event.count("}"):  # else it is only the first part of an event
            yield from _normalised(
                "events kept without their unreadable arguments: {}", _ARGS.sub("}", with_name)
            )


def parse_header(before: str, after: str, repairs: Counter[str]) -> dict[str, Any]:
    """All but the events: the text up to their opening bracket, and that after their closing one."""
    for text in (f"{before}]{after}", f"{before}]}}"):
        with suppress(ValueError):
            header = dict(LENIENT.decode(text))
            header.pop("traceEvents", None)
            return header
        repairs["its header is damaged; only part of it was read"] = bool(after)
    repairs["its header is damaged; only part of it was read"] = 1
    header = {}
    for key in re.finditer(
        r'"(baseTimeNanoseconds|distributedInfo|host_name)"\s*:\s*', text := before + after
    ):
        with suppress(ValueError):
            header[key[1]] = LENIENT.raw_decode(text, key.end())[0]
    return header


def _escape(value: re.Match[str]) -> str:
    return value[1] + _ESCAPE_OR_BARE.sub(lambda found: found[1] or f"\\{found[0]}", value[2]) + value[3]


def _normalised(repair: str, event: str) -> Iterator[tuple[str, str]]:
    try:
        fields = LENIENT.decode(event)
    except ValueError:
        return
    if isinstance(fields, dict):
        fields = {
            key: str(value) if key in _TEXT_KEYS else value
            for key, value in fields.items()
            if value is not None
        }
        yield repair, json.dumps(fields, ensure_ascii=False).encode(errors="replace").decode()
