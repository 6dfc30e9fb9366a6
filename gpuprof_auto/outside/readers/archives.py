"""A zip file as a folder. A file in it has the path `traces.zip/rank0/trace.json`."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from lzma import LZMAError
from pathlib import Path, PurePosixPath

from gpuprof_auto.errors import InputError

DAMAGED_DATA = (zipfile.BadZipFile, zlib.error, LZMAError, EOFError)


def is_zip(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) in (b"PK\3\4", b"PK\5\6")
    return False


def file_on_disk(path: Path) -> Path:
    """The path itself, or the zip file that holds it."""
    return path if path.exists() else next(filter(is_zip, path.parents), path)


def files_in_zip(path: Path) -> list[Path]:
    with _open_zip(path) as archive:
        return sorted(_by_path(path, archive))


@contextmanager
def open_member(path: Path) -> Iterator[tuple[zipfile.ZipFile, zipfile.ZipInfo]]:
    with _open_zip(holder := file_on_disk(path)) as archive:
        if (member := _by_path(holder, archive).get(path)) is None:
            raise InputError(f"{holder} holds no such file")
        if member.flag_bits & 1:
            raise InputError("it is encrypted: unpack it first")
        # Python expands the other methods without a bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError("it is packed by another method than deflate: unpack it first")
        yield archive, member


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (*DAMAGED_DATA, NotImplementedError, ValueError):
        raise InputError(f"the zip file {path} is damaged or cut short: copy it again") from None


def _by_path(path: Path, archive: zipfile.ZipFile) -> dict[Path, zipfile.ZipInfo]:
    def parts(name: str) -> list[str]:
        return [part for part in PurePosixPath(name.replace("\\", "/")).parts if part not in ("/", "..")]

    return {path.joinpath(*parts(one.filename)): one for one in archive.infolist() if not one.is_dir()}
