"""The step log's format: one memory-mapped file of rings. docs/formats.md describes it.

Every record ends in `start_ns`, which is written last. So a record whose `start_ns` is 0 is unused or torn,
and one whose `end_ns` is 0 is still open. Times are CLOCK_MONOTONIC.
"""

import struct
from typing import NamedTuple

MAGIC = b"gpuprofL"
VERSION = 2
PAGE = 4096

Fields = dict[str, str]  # names and struct codes, in order

# The native core has the first two as C structs.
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
# These two add to the step of the same `start_ns`, once the GPU or the engine has finished it.
DEVICE_FIELDS = {"device_start_ns": "q", "device_end_ns": "q", "launched_ns": "q", "start_ns": "q"}
RESULT_FIELDS = {"produced": "I", "drafted": "I", "start_ns": "q"}
STACK_FIELDS = {"step": "q", "text": "2032s", "start_ns": "q"}
# A request is known by a hash of its id. An id that is too long for one record goes on in the next.
ID_PART_BYTES = 48
REQUEST_ID_FIELDS = {"key": "8s", "text": f"{ID_PART_BYTES}s", "start_ns": "q"}
REQUEST_EVENT_FIELDS = {
    "key": "8s",
    "event": "I",
    "prompt_tokens": "I",
    "cached_tokens": "I",
    "output_tokens": "I",
    "start_ns": "q",
}
LOAD_FIELDS = {
    "running": "I",
    "waiting": "I",
    "most_running": "I",
    "held_by": "I",
    "cache_use": "d",
    "start_ns": "q",
}
UNKNOWN_COUNT = 2**32 - 1
UNKNOWN_NS = -1

# Each ring's fields, and its MiB of a log of the default size. A record's size must divide a page.
DEFAULT_MIB = 100
RINGS: dict[str, tuple[Fields, float]] = {
    "steps": (STEP_FIELDS, 24),
    "spans": (SPAN_FIELDS, 34),
    "idle_spans": (SPAN_FIELDS, 0.25),
    "pauses": (SPAN_FIELDS, 1.75),
    "stacks": (STACK_FIELDS, 1),
    "device_steps": (DEVICE_FIELDS, 12),
    "results": (RESULT_FIELDS, 6),
    "request_events": (REQUEST_EVENT_FIELDS, 10),
    "request_ids": (REQUEST_ID_FIELDS, 5),
    "loads": (LOAD_FIELDS, 5),
}
STEPS, SPANS, IDLE_SPANS, PAUSES, STACKS, DEVICE_STEPS, RESULTS, REQUEST_EVENTS, REQUEST_IDS, LOADS = range(
    len(RINGS)
)
STEP, SPAN, _, _, STACK, DEVICE_STEP, RESULT, REQUEST_EVENT, REQUEST_ID, LOAD = (
    struct.Struct("<" + "".join(fields.values())) for fields, _ in RINGS.values()
)
NAMES = "names"  # no ring, but UTF-8 lines: a name, and after a tab its role
_NAMES_SHARE = 1

# The names of pauses.
GC, TORCH_COMPILE, TRITON_COMPILE = "gc", "torch.compile", "triton.compile"
CAPTURE_START, CAPTURE_STOP = "capture.start", "capture.stop"
CPU_WAIT = "cpu.wait"
STOPPED = "process.stopped"
CACHE_FULL = "cache.full"  # requests wait, and the KV cache has no room for any

COLLECTIVE_WAIT = "collective.wait"  # a span

_START = struct.Struct("<8sQqQQ")
_FORMAT_1_REGIONS = struct.Struct("<12Q")
_COUNT = struct.Struct("<Q")
_ENTRY = struct.Struct("<16sQQQQ208s")
REGION_USE = struct.Struct("<QQ")  # the part of an entry that changes: `used` and `has_wrapped`


class Region(NamedTuple):
    """An entry of the directory. It says all that a reader needs, so a new kind needs no new format."""

    kind: str
    offset: int
    size: int
    used: int  # bytes, beyond which nothing is written
    has_wrapped: bool
    fields: Fields


class Header(NamedTuple):
    unix_minus_monotonic_ns: int
    main_thread: int
    is_trimmed: int
    regions: list[Region]

    def pack(self) -> bytes:
        entries = (
            _ENTRY.pack(region.kind.encode(), *region[1:5], _spelt(region.fields)) for region in self.regions
        )
        return _START.pack(MAGIC, VERSION, *self[:3]) + _COUNT.pack(len(self.regions)) + b"".join(entries)

    @classmethod
    def unpack(cls, page: bytes) -> "Header":
        """Raises ValueError."""
        if len(page) < _START.size or not page.startswith(MAGIC):
            raise ValueError("it is not a step log")
        _, version, offset_ns, main_thread, is_trimmed = _START.unpack_from(page)
        if version > VERSION:
            raise ValueError(f"it has version {version}: upgrade gpuprof-auto")
        try:
            regions = _format_1_regions(page) if version == 1 else _regions(page)
        except (struct.error, ValueError):
            raise ValueError("its header is damaged") from None
        return cls(offset_ns, main_thread, is_trimmed, regions)


def region_use_offset(index: int) -> int:
    return _START.size + _COUNT.size + index * _ENTRY.size + struct.calcsize("<16sQQ")


def offset_of(field: str, fields: Fields) -> int:
    return struct.calcsize("<" + "".join(list(fields.values())[: list(fields).index(field)]))


def lay_out(regions: list[Region]) -> list[Region]:
    placed, offset = [], PAGE
    for region in regions:
        placed.append(region._replace(offset=offset))
        offset += region.size + -region.size % 8
    return placed


def share_out(total_bytes: int) -> list[Region]:
    """The rings in their order, and then the names."""

    def region(kind: str, fields: Fields, share: float) -> Region:
        size = int((total_bytes - PAGE) * share / DEFAULT_MIB) // STACK.size * STACK.size
        return Region(kind, 0, size, 0, False, fields)

    return lay_out([*(region(kind, *ring) for kind, ring in RINGS.items()), region(NAMES, {}, _NAMES_SHARE)])


def _spelt(fields: Fields) -> bytes:
    return " ".join(f"{name}:{code}" for name, code in fields.items()).encode()


def _regions(page: bytes) -> list[Region]:
    regions = []
    for index in range(_COUNT.unpack_from(page, _START.size)[0]):
        kind, offset, size, used, has_wrapped, spelt = _ENTRY.unpack_from(
            page, _START.size + _COUNT.size + index * _ENTRY.size
        )
        fields = dict(field.split(":") for field in spelt.rstrip(b"\0").decode().split())
        regions.append(Region(kind.rstrip(b"\0").decode(), offset, size, used, bool(has_wrapped), fields))
    return regions


def _format_1_regions(page: bytes) -> list[Region]:
    """It had six fixed regions, and did not say which had come round."""
    numbers = _FORMAT_1_REGIONS.unpack_from(page, _START.size)
    kinds: dict[str, Fields] = {NAMES: {}}
    kinds |= {kind: fields for kind, (fields, _) in list(RINGS.items())[:5]}
    return [
        Region(kind, offset, size, size, False, fields)
        for (kind, fields), offset, size in zip(kinds.items(), numbers[::2], numbers[1::2], strict=True)
    ]
