"""A file's bytes, expanded if it is compressed, within limits."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
from isal import isal_zlib

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside import progress
from gpuprof_auto.outside.readers.archives import DAMAGED_DATA, file_on_disk, open_member

MAX_EXPANDED_BYTES = 16 << 30
MAX_EXPANSION = 500  # real traces expand 10 to 60 times
_FREE_EXPANSION_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 19
_PACKED_BYTES = 1 << 15  # which mostly expand to one block: each block has a fixed cost for its reader
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a frame to skip


def is_packed(path: Path) -> bool:
    if file_on_disk(path) != path:
        return True
    with path.open("rb") as file:
        return file.read(4).startswith((_GZIP_MAGIC, *_ZSTD_MAGICS))


def read_blocks(path: Path, repairs: Counter[str]) -> Iterator[bytes]:
    with _open(path) as (file, size, stored_size):
        expanded = 0
        for block in _expand(file, repairs):
            expanded += len(block)
            stored = file.tell() * stored_size // max(size, 1)
            if expanded > _FREE_EXPANSION_BYTES and expanded > MAX_EXPANSION * stored:
                raise InputError(f"it expands more than {MAX_EXPANSION} times, which no trace does")
            if max(expanded, size) > MAX_EXPANDED_BYTES:
                raise InputError(f"it holds more than the limit of {MAX_EXPANDED_BYTES >> 30} GiB")
            progress.report(f"reading {path.name}", file.tell(), size)
            yield block


@contextmanager
def _open(path: Path) -> Iterator[tuple[IO[bytes], int, int]]:
    """With its size, and what it takes on disk."""
    if file_on_disk(path) == path:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            yield file, size, size
        return
    try:
        with open_member(path) as (archive, member), archive.open(member) as file:
            yield file, member.file_size, min(member.compress_size, file_on_disk(path).stat().st_size)
    except (*DAMAGED_DATA, NotImplementedError):
        raise InputError("its zip data is damaged: copy it again") from None


def _expand(file: IO[bytes], repairs: Counter[str]) -> Iterator[bytes]:
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(_GZIP_MAGIC):
        return _gunzip(iter(lambda: file.read(_PACKED_BYTES), b""), repairs)
    return _unzstd(file, repairs) if magic in _ZSTD_MAGICS else iter(lambda: file.read(_BLOCK_BYTES), b"")


def _unzstd(file: IO[bytes], repairs: Counter[str]) -> Iterator[bytes]:
    try:
        # The small reads keep what precedes a cut, since Arrow drops the read that meets it.
        with pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd") as stream:
            yield from iter(lambda: stream.read(2 * _PACKED_BYTES), b"")
    except OSError:
        repairs["its zstd data is cut short or damaged; all from shortly before there on is lost"] = 1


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
