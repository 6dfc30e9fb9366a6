"""A device's peaks."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

_MAKER = re.compile(r"^(nvidia|amd|instinct|\s)+")


@dataclass(frozen=True)
class Peaks:
    gbps: float | None = None
    tflops: float | None = None
    fp8_tflops: float | None = None


def peaks_of(device: str | None) -> Peaks | None:
    """The whole name must match: H20 begins H200, and an A100 of 40 GB has less bandwidth."""
    return {_plain(name): peaks for name, peaks in known_devices().items()}.get(_plain(device or ""))


@functools.cache
def known_devices() -> dict[str, Peaks]:
    table = msgspec.toml.decode(Path(__file__).with_name("devices.toml").read_bytes())
    return msgspec.convert(table["devices"], dict[str, Peaks])


def _plain(name: str) -> str:
    return " ".join(_MAKER.sub("", name.lower()).split())
