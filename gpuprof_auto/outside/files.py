"""Writing files that are either whole or absent."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuprof_auto.errors import InputError


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse before the work is done, not after."""
    if output.exists() and not output.is_file():
        raise InputError(f"the output {output} is a folder or device: give the name of a file")
    if output.exists() and any(output.samefile(source) for source in inputs):
        raise InputError(f"the output {output} would replace an input: give another name")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if not os.access(output.parent, os.W_OK):
        raise InputError(f"cannot write in {output.parent}: choose an output elsewhere")


@contextmanager
def appear_by_rename(path: Path) -> Iterator[Path]:
    """Yields a temporary path beside `path`, and renames it if the block succeeds."""
    temporary = path.with_name(f".gpuprof-{os.urandom(6).hex()}.part")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
