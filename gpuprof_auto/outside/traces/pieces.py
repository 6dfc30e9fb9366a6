"""Joining the pieces of one capture."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from isal import igzip

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import appear_by_rename


@dataclass(frozen=True)
class Contents:
    kernels: int
    step_spans: int


def join_pieces(pieces: list[Path], output: Path, header: dict[str, Any]) -> Contents:
    try:
        documents = [msgspec.json.decode(piece.read_bytes()) for piece in pieces]
    except msgspec.DecodeError as error:
        raise InputError(f"torch wrote invalid JSON: {error}") from None
    events = [event for document in documents for event in document["traceEvents"]]
    with appear_by_rename(output) as temporary:
        joined = {**documents[0], **header, "traceName": output.name, "traceEvents": events}
        temporary.write_bytes(igzip.compress(msgspec.json.encode(joined)))
    return Contents(
        kernels=sum(event.get("cat") == "kernel" for event in events),
        step_spans=sum(e.get("cat") == "user_annotation" and e["name"].startswith("step[") for e in events),
    )
