"""The step log's format: one memory-mapped file of rings. docs/formats.md describes it.

A record is written by one `pack_into`, which zeroes it first and sets `start_ns` last. So a record whose
`start_ns` is 0 is unused or torn, and one whose `end_ns` is 0 is still open. Times are CLOCK_MONOTONIC.
"""

import struct
from typing import NamedTuple

MAGIC = b"gpuprofL"
VERSION = 1

# Field names and struct codes, in order.
SPAN_FIELDS = {"end_ns": "q", "thread": "Q", "name": "q", "start_ns": "q"}
STEP_FIELDS = {
    "end_ns": "q",
    "cpu_ns": "q",
    "device_ns": "q",
    "number": "q",
    "batch_size": "I",
    "tokens": "I",
    "context": "I",
    "stage": "B",
    "is_captured": "B",
    "follows_idle": "B",
    "graph_replays": "B",
    "thread": "Q",
    "start_ns": "q",
}
STACK_FIELDS = {"step": "q", "text": "2032s", "start_ns": "q"}
UNKNOWN_COUNT = 2**32 - 1
UNKNOWN_NS = -1

SPAN, STEP, STACK = (
    struct.Struct("<" + "".join(fields.values())) for fields in (SPAN_FIELDS, STEP_FIELDS, STACK_FIELDS)
)

# The names of pauses.
GC, TORCH_COMPILE, TRITON_COMPILE = "gc", "torch.compile", "triton.compile"
CAPTURE_START, CAPTURE_STOP = "capture.start", "capture.stop"
CPU_WAIT = "cpu.wait"

COLLECTIVE_WAIT = "collective.wait"  # a span


class Region(NamedTuple):
    offset: int
    size: int

    def slots(self, record: struct.Struct) -> range:
        return range(self.offset, self.offset + self.size, record.size)


class Header(NamedTuple):
    unix_minus_monotonic_ns: int
    main_thread: int
    is_trimmed: int
    names: Region  # UTF-8, each ended by a newline
    steps: Region
    spans: Region
    idle_spans: Region  # kept apart, so that a loop with nothing to do pushes nothing else out
    pauses: Region
    stacks: Region

    def pack(self) -> bytes:
        return HEADER.pack(MAGIC, VERSION, *self[:3], *(number for region in self[3:] for number in region))

    @classmethod
    def unpack(cls, content: bytes) -> "Header":
        """Raises ValueError."""
        if len(content) < HEADER.size or not content.startswith(MAGIC):
            raise ValueError("it is not a step log")
        _, version, offset_ns, main_thread, is_trimmed, *numbers = HEADER.unpack_from(content)
        if version > VERSION:
            raise ValueError(f"it has version {version}: upgrade gpuprof-auto")
        return cls(offset_ns, main_thread, is_trimmed, *map(Region, numbers[::2], numbers[1::2]))


HEADER = struct.Struct("<8sQqQQ12Q")
_PAGE = 4096


def lay_out(sizes: list[int]) -> list[Region]:
    regions, offset = [], _PAGE
    for size in sizes:
        regions.append(Region(offset, size))
        offset += size + -size % 8
    return regions


def share_out(total_bytes: int) -> list[Region]:
    """In the order of the header. Of 64 MiB, that is 390,000 steps and 1,170,000 spans."""
    sixty_fourths = (1, 24, 36, 0.25, 1.75, 1)
    return lay_out(
        [int((total_bytes - _PAGE) * share / 64) // STACK.size * STACK.size for share in sixty_fourths]
    )
