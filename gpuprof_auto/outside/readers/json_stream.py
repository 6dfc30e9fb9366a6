"""The events of a JSON trace, a block at a time, so that memory stays small and damage stays local."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers import json_repair

MAX_ITEM_CHARACTERS = 16 << 20  # of one event, and of all that is not an event

_Event = TypeVar("_Event")

_OPENING = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
# A guess at where one event ends and the next begins. Decoding proves it right or wrong.
_BOUNDARY = re.compile(r'\}\s*,?\s*(?=\{\s*"\w{1,16}"\s*:)')
_EVENT_END = re.compile(_BOUNDARY.pattern + r'|\}[\s,]*(?=\]\s*(?:,\s*"|\}\s*\Z|\Z))')
_BETWEEN_EVENTS = re.compile(r"[\s,]*")
_MOST_GUESSES = 16
_LOOK_AHEAD = 1 << 16
_LAST_BOUNDARY_WITHIN = (1 << 10, _LOOK_AHEAD)


class JsonStream(Generic[_Event]):
    """`decode` turns a JSON array into events, or raises msgspec's error."""

    def __init__(
        self, texts: Iterator[str], decode: Callable[[str], list[_Event]], repairs: Counter[str]
    ) -> None:
        self._texts, self._decode, self._repairs = texts, decode, repairs
        self._pending = ""
        self._has_more = True
        self._is_closed = False
        self.header: dict[str, Any] = {}  # complete after the last batch

    def batches(self) -> Iterator[list[_Event]]:
        while not (opening := _OPENING.search(self._pending)):
            if not self._read_more():
                raise InputError(
                    'it has no "traceEvents" list, so it is no trace, or was cut before its first event'
                )
        before, self._pending = self._pending[: opening.end()], self._pending[opening.end() :]
        while not self._is_closed and self._has_more:
            self._read_more()
            events = self._decode_in_one_go() if self._has_more else None
            yield self._decode_one_by_one() if events is None else events
        while self._read_more():
            pass
        is_object = not before.lstrip().startswith("[")
        if not self._is_closed and (is_object or self._pending):  # a bare array may be left open
            self._repairs["it is cut short; the events before the cut were read"] = 1
        if self._is_closed and _OPENING.search(self._pending):
            self._repairs["a second trace follows the first in it, and was not read"] = 1
        if is_object:
            after = self._pending if self._is_closed else ""
            self.header = json_repair.parse_header(before, after, self._repairs)

    def _read_more(self) -> bool:
        if len(self._pending) > MAX_ITEM_CHARACTERS:
            raise InputError(
                f"it is no trace, or has an event or header over {MAX_ITEM_CHARACTERS >> 20} MiB"
            )
        text = next(self._texts, None)
        self._pending += (text or "").rstrip("\0")  # a killed writer may leave zeros where its data should be
        self._has_more = text is not None
        return self._has_more

    def _decode_in_one_go(self) -> list[_Event] | None:
        """All the events up to the last boundary, if they are sound."""
        text = self._pending
        for distance in _LAST_BOUNDARY_WITHIN:
            if boundaries := list(_BOUNDARY.finditer(text, max(len(text) - distance, 0))):
                with suppress(msgspec.DecodeError):
                    events = self._decode(f"[{text[: boundaries[-1].start() + 1]}]")
                    self._pending = text[boundaries[-1].end() :]
                    return events
                break
        return None

    def _decode_one_by_one(self) -> list[_Event]:
        text, position, events = self._pending, 0, []
        while (position := _skip(_BETWEEN_EVENTS, text, position)) < len(text):
            if text[position] == "]":
                self._is_closed, position = True, position + 1
                break
            if self._has_more and len(text) - position < _LOOK_AHEAD:
                break
            found, end = self._decode_next(text, position)
            if end is None:
                break
            events += found or []
            self._repairs["unreadable events lost: {}"] += found is None
            position = end
        self._pending = text[position:]
        return events

    def _decode_next(self, text: str, start: int) -> tuple[list[_Event] | None, int | None]:
        """The event, if it can be saved, and its end, if the text reaches that far."""
        guessed_end = _guess_end(text, start)
        if guessed_end and (found := self._decode_mending(text[start:guessed_end])):
            return found, guessed_end
        try:
            end = json_repair.LENIENT.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or len(text) - error.pos < len("-Infinity")
            return None, None if ran_out else guessed_end
        except ValueError:  # an integer of thousands of digits
            return None, guessed_end
        return self._decode_mending(text[start:end]), end

    def _decode_mending(self, event: str) -> list[_Event] | None:
        for repair, version in json_repair.versions(event):
            with suppress(msgspec.DecodeError):
                events = self._decode(f"[{version}]")
                if repair:
                    self._repairs[repair] += 1
                return events
        return None


def _guess_end(text: str, start: int) -> int | None:
    """Of an event that may be damaged: the first likely place at which its braces balance."""
    first = None
    for match in islice(_EVENT_END.finditer(text, start), _MOST_GUESSES):
        end = match.start() + 1
        if text.count("{", start, end) == text.count("}", start, end):
            return end
        first = first or end
    return first


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
