"""The file that has a worker's totals, its heartbeat and any standstill."""

import time
from pathlib import Path

from gpuprof_auto.inside import core
from gpuprof_auto.inside.mapping import MappedFile
from gpuprof_auto.rundir.tally import BYTES, ROWS_BYTES, Standstill, pack_state


class Tally:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: MappedFile | None = None
        self._map_file()
        self.beat()

    def beat(self, standstill: Standstill | None = None) -> None:
        """The core has the totals too, so a file that was emptied or removed comes back whole."""
        if self._file is not None and self._file.is_lost():
            self.close()
            if self._path.parent.is_dir():
                self._map_file()
        if self._file is not None:
            core.write(self._file.memory, ROWS_BYTES, pack_state(time.time_ns(), standstill))

    def close(self) -> None:
        core.use_tally(None)
        file, self._file = self._file, None
        if file is not None:
            file.detach()

    def _map_file(self) -> None:
        file = MappedFile(self._path, BYTES)
        file.reserve(0, BYTES)
        core.use_tally(file.memory)
        self._file = file
