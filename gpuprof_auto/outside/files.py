"""Writing files that are either whole or absent."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def appear_by_rename(path: Path) -> Iterator[Path]:
    """Yields a temporary path beside `path`, and renames it if the block succeeds."""
    temporary = path.with_name(f".gpuprof-{os.urandom(6).hex()}.part")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
