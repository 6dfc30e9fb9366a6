"""Files that we map or lock without keeping a descriptor, since all of those are the program's.

Python's mmap keeps one, and closes it later even if the program has reused its number.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import struct
from pathlib import Path

from gpuprof_auto.inside import core

_MAP_FIXED, _MAP_NORESERVE, _MADV_POPULATE_WRITE = 0x10, 0x4000, 23  # not in Python's mmap
_READ_AND_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class MappedFile:
    """A new, sparse file. Its memory stays valid for good, since an open span may still write to it."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size = path, size
        if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < size:  # trying would bring SIGXFSZ
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        path.unlink(missing_ok=True)
        with open(path, "x+b", buffering=0, opener=_private) as file:
            file.truncate(size)
            self._inode = os.fstat(file.fileno()).st_ino
            self._address = _map(None, size, _READ_AND_WRITE, mmap.MAP_SHARED, file.fileno())
        _libc.madvise(self._address, size, mmap.MADV_RANDOM)  # reading ahead would allocate too
        core.guard(self._address, size)
        self.memory = memoryview((ctypes.c_char * size).from_address(self._address)).cast("B")

    def reserve(self, start: int, end: int) -> None:
        """Before any write there: touching a hole on a full disk is SIGBUS."""
        with self._path.open("r+b", buffering=0) as file:
            os.posix_fallocate(file.fileno(), start, end - start)

    def load(self, start: int, end: int) -> None:
        """One call instead of a page fault in each of many steps."""
        start -= start % mmap.PAGESIZE
        _libc.madvise(self._address + start, end - start, _MADV_POPULATE_WRITE)

    def is_lost(self) -> bool:
        try:
            found = self._path.stat()
        except FileNotFoundError:
            return True
        except OSError:  # the program has changed its user or its root, and the mapping works on
            return core.has_faulted(self._address)
        return (found.st_ino, found.st_size) != (self._inode, self._size) or core.has_faulted(self._address)

    def detach(self) -> None:
        """Further writes go nowhere."""
        flags = _MAP_FIXED | _MAP_NORESERVE | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        _map(self._address, self._size, _READ_AND_WRITE, flags, -1)
        core.guard(self._address, 0)


class FileLock:
    """Held by a mapping of the file. A forked child does not inherit it, and it ends with the process."""

    def __init__(self, path: Path, is_shared: bool = False) -> None:
        self._path, self._kind = path, fcntl.F_RDLCK if is_shared else fcntl.F_WRLCK
        self._address: int | None = None

    def acquire(self) -> None:
        """Raises BlockingIOError if it is taken."""
        if self._address is None:
            with open(self._path, "a+b", buffering=0, opener=_private) as file:
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqq", self._kind, os.SEEK_SET, 0, 0, 0))
                self._address = _map(None, 1, 0, mmap.MAP_PRIVATE, file.fileno())
                _libc.madvise(self._address, 1, mmap.MADV_DONTFORK)

    def release(self) -> None:
        if self._address is not None:
            _libc.munmap(self._address, 1)
            self._address = None


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    if (mapped := _libc.mmap(address, size, protection, flags, descriptor, 0)) == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return int(mapped)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
