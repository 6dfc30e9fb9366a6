"""A file's bytes, expanded if it is gzipped, within limits."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from isal import isal_zlib

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside import progress

MAX_EXPANDED_BYTES = 16 << 30
MAX_EXPANSION = 500  # real traces expand 10 to 30 times
_FREE_EXPANSION_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == _GZIP_MAGIC


def read_blocks(path: Path, repairs: Counter[str]) -> Iterator[bytes]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        gzipped = is_gzipped(path)
        blocks: Iterator[bytes] = iter(
            partial(file.read, _BLOCK_BYTES // 8 if gzipped else _BLOCK_BYTES), b""
        )
        expanded = 0
        for block in _gunzip(blocks, repairs) if gzipped else blocks:
            expanded += len(block)
            if expanded > _FREE_EXPANSION_BYTES and expanded > MAX_EXPANSION * file.tell():
                raise InputError(f"it expands more than {MAX_EXPANSION} times, which no trace does")
            if max(expanded, size) > MAX_EXPANDED_BYTES:
                raise InputError(f"it holds more than the limit of {MAX_EXPANDED_BYTES >> 30} GiB")
            progress.report(f"reading {path.name}", file.tell(), size)
            yield block


def _gunzip(blocks: Iterator[bytes], repairs: Counter[str]) -> Iterator[bytes]:
    """Unlike a gzip file object, this hands over all that precedes a cut."""
    stream = isal_zlib.decompressobj(wbits=31)
    try:
        for block in blocks:
            while block := block.lstrip(b"\0") if stream.eof else block:
                if stream.eof:
                    stream = isal_zlib.decompressobj(wbits=31)
                yield stream.decompress(block, _BLOCK_BYTES)
                block = stream.unused_data if stream.eof else stream.unconsumed_tail
        while not stream.eof and (rest := stream.decompress(b"", _BLOCK_BYTES)):
            yield rest
    except isal_zlib.error:  # type: ignore[misc]
        repairs["its gzip data is damaged; all from shortly before the damage on is lost"] = 1
    else:
        repairs["its gzip data is cut short"] = not stream.eof
