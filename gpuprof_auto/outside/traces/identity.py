"""Which rank, node and capture a trace comes from, by its name and header."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpuprof_auto.outside.traces.tracks import Id, Tracks

AXES = ("DP", "PP", "EP", "TP")  # in the order of sorting

_SGLANG_AXES = re.compile(r"(?:^|(?<=-))TP-\d{1,9}(?:-(?:DP|PP|EP)-\d{1,9})*")
_AXIS = re.compile(r"(?<![a-z])(DP|PP|EP|TP)[-_]?(\d{1,9})", re.IGNORECASE)
_VLLM_AXES = re.compile(r"(?:(?:dp|pp|tp|[dp]cp|ep)\d{1,9}_)+(?=rank)")
_NUMBER = re.compile(r"(?<![a-z])rank[-_]?(\d{1,9})(?!\d)", re.IGNORECASE)
_RANK_FOLDER = re.compile(r"(?:.*[-_.])?(?:rank|worker)[-_=]?(\d{1,9})", re.IGNORECASE)
_AXES_FOLDER = re.compile(r"(?:(?:DP|PP|EP|TP)[-_]?\d{1,9}[-_]?){2,}|TP-\d{1,9}", re.IGNORECASE)
_TIME_IN_NAME = re.compile(r"\.\d{9,}\b")
_PROCESS_LABEL = re.compile(r"\[[^]]+\]")


@dataclass(frozen=True)
class TraceIdentity:
    path: Path
    axes: dict[str, int] = field(default_factory=dict)
    number: int | None = None
    world_size: int | None = None
    host: str | None = None
    capture: str = ""  # the same for the files that the ranks wrote together
    worker_folder: Path | None = None  # if its number is only that of such a folder

    @classmethod
    def from_name(cls, path: Path) -> "TraceIdentity":
        sglang = [*_SGLANG_AXES.finditer(path.name)][-1:]  # the prefix and ID are the user's
        found = sglang[0] if sglang else _VLLM_AXES.search(path.name)
        axes = axes_in(found[0] if found else "")
        if sglang:
            stage = path.name[sglang[0].end() :].partition(".")[0]
            return cls(path, axes, capture=path.name[: sglang[0].start()].rstrip("-") + stage)
        number = _NUMBER.search(path.name)
        for folder in () if axes or number else path.absolute().parents:
            number = _RANK_FOLDER.fullmatch(folder.name)
            axes = axes_in(folder.name) if _AXES_FOLDER.fullmatch(folder.name) or number else {}
            if number and not axes and "rank" not in folder.name.lower():
                return cls(path, number=int(number[1]), worker_folder=folder)
            if axes or number:
                break
        return cls(path, axes, int(number[1]) if number else None)

    def with_header(self, header: dict[str, Any]) -> "TraceIdentity":
        def integer(section: Any, key: str) -> int | None:
            value = section.get(key) if isinstance(section, dict) else None
            return value if type(value) is int and 0 <= value < 10**6 else None

        distributed, ours = header.get("distributedInfo"), header.get("gpuprof")
        our_rank = ours.get("rank") if isinstance(ours, dict) else None
        axes = {axis: index for axis in AXES if (index := integer(our_rank, axis.lower())) is not None}
        number = integer(distributed, "rank")
        return replace(
            self,
            axes=axes or self.axes,
            number=self.number if number is None else number,
            world_size=integer(distributed, "world_size"),
            host=str(header["host_name"]) if header.get("host_name") else None,
        )

    @property
    def is_rank(self) -> bool:
        return bool(self.axes) or self.number is not None

    @property
    def is_front_end(self) -> bool:
        """vLLM traces its API server too."""
        return ".async_llm." in self.path.name

    @property
    def process_name(self) -> str:
        """torch names the traces of one process alike, but for the time."""
        return _TIME_IN_NAME.sub("", self.path.name)

    @property
    def label(self) -> str:
        if self.axes:
            return "-".join(
                f"{axis}-{self.axes[axis]}" for axis in ("TP", "DP", "PP", "EP") if axis in self.axes
            )
        return self.path.name if self.number is None else f"rank {self.number}"

    @property
    def order(self) -> tuple[Any, ...]:
        return not self.is_rank, *(self.axes.get(axis, 0) for axis in AXES), self.number or 0

    @property
    def node(self) -> tuple[str | None, Path]:
        """Traces often lack a host name, or have a container's; people keep a folder per node."""
        return self.host, self.path.absolute().parent

    @property
    def node_name(self) -> str:
        return self.host or self.path.absolute().parent.name


def identities_of(files: Iterable[Path]) -> list[TraceIdentity]:
    """A worker's folder with the traces of several processes is a host's or a pod's, and gives no rank."""
    identities, processes = list(map(TraceIdentity.from_name, files)), defaultdict(set)
    for identity in identities:
        processes[identity.worker_folder].add(identity.process_name)
    return [
        replace(identity, number=None)
        if identity.worker_folder and len(processes[identity.worker_folder]) > 1
        else identity
        for identity in identities
    ]


def axes_in(text: str) -> dict[str, int]:
    return {axis.upper(): int(index) for axis, index in _AXIS.findall(text)}


def label_of_process(tracks: Tracks, pid: Id) -> str:
    """Its rank in a merged trace: SGLang puts [TP00-DP01] before each pid, and we before each name."""
    caption = tracks.processes.get(pid)
    found = _PROCESS_LABEL.match(pid if isinstance(pid, str) else (caption and caption.name) or "")
    return found[0] if found else ""
