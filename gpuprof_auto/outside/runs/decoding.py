"""One line of a journal as a record, if a process could have written it."""

import re
import typing
from contextlib import suppress

import msgspec

from gpuprof_auto.rundir import records
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.settings.windows import parse_windows

UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)

_RECORD_TYPES = {kind.__name__: kind for kind in typing.get_args(records.Record)}
_MOST_RANKS = 1 << 20
_LARGE_NUMBER = re.compile(rb"[:,\[]\s*-?(?:9\d{18}|\d{20}|[\d.]+[eE]\+?\d)")


def decode_record(line: bytes) -> records.Record | None:
    with suppress(*UNDECODABLE):
        fields = msgspec.json.decode(line, type=dict[str, typing.Any])
        is_sound = not may_have_unsound_numbers(line) or has_sound_numbers(fields)
        if (kind := _RECORD_TYPES.get(str(fields.get("record")))) and is_sound:
            record: records.Record = msgspec.convert(fields, kind)
            return record if _is_possible(record) else None
    return None


def may_have_unsound_numbers(json_text: bytes) -> bool:
    return _LARGE_NUMBER.search(json_text) is not None


def has_sound_numbers(value: object) -> bool:
    """Whether each number in decoded JSON fits in 64 bits."""
    if isinstance(value, dict | list):
        return all(map(has_sound_numbers, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) < 2**63


def _is_possible(record: records.Record) -> bool:
    """Raises ValueError too."""
    match record:
        case records.WorkerReady():
            return _is_a_rank(record.rank)
        case records.WindowsArmed():
            return all(map(parse_windows, record.windows))
        case records.CaptureStarted():  # these go into file names
            return not set(f"{record.prefix}{record.capture_id}") & {"/", "\0"} and _is_a_time(
                record.unix_time_ns
            )
        case records.ProcessStarted() | records.FirstStep() | records.TimeSpent():
            return _is_a_time(record.unix_time_ns)
        case records.DeviceFound():
            return re.fullmatch(r"[\w-]{1,64}", record.uuid) is not None
        case records.PreflightMeasured():
            rates = [(size, rounds) for test in record.rates.values() for size, rounds in test.items()]
            is_measured = all(int(size) >= 0 and min(rounds) > 0 for size, rounds in rates)
            return is_measured and _is_a_rank(Rank(record.rank, record.world_size))
    return True


def _is_a_time(unix_ns: int | None) -> bool:
    return 0 <= (unix_ns or 0) < 2**62


def _is_a_rank(rank: Rank) -> bool:
    numbers = (rank.number, rank.world_size, rank.tp, rank.dp, rank.pp, rank.ep)
    return all(abs(number or 0) <= _MOST_RANKS for number in numbers)
