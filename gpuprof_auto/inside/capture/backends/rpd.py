"""RPD: AMD's tracer, which the launcher preloads. Every process appends to one database."""

import ctypes
import threading

from gpuprof_auto.inside.capture.backends.backend import Backend, Unavailable
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans.markers import markers
from gpuprof_auto.rundir.layout import Piece
from gpuprof_auto.settings.options import Settings

_FLUSH_LIMIT_S = 5

_flusher: threading.Thread | None = None


class RpdTracer(Backend):
    """Through its C functions: its Python class deletes the database unless it is set up just so."""

    activities = ("RPD",)

    def __init__(self, settings: Settings, piece: Piece, journal: Journal) -> None:
        self._library, self._journal = ctypes.CDLL(None), journal
        if not hasattr(self._library, "rpdstart"):
            raise Unavailable("RPD's tracer is not loaded in this process: the program must keep LD_PRELOAD")
        if _flusher is not None and _flusher.is_alive():  # it holds the lock that rpdstart waits for
            raise Unavailable("RPD's tracer is still flushing an earlier capture")

    def start(self) -> None:
        self._library.rpdstart()  # starts and stops are counted, so they must pair up
        if hasattr(self._library, "roctxRangePushA"):
            markers.send_to(self._library.roctxRangePushA, self._library.roctxRangePop)
        else:
            self._journal.warn(
                "activity-skipped", "no roctx library is loaded, so RPD captures hold no spans"
            )

    def stop(self, keep: bool) -> None:
        global _flusher
        markers.stop_sending()
        self._library.rpdstop()
        # Some versions never return from a flush, and without one a killed worker loses its rows.
        _flusher = threading.Thread(target=self._library.rpdflush, name="gpuprof-rpd-flush", daemon=True)
        _flusher.start()
        _flusher.join(_FLUSH_LIMIT_S)
        if _flusher.is_alive():
            self._journal.warn(
                "rpd-flush",
                f"RPD's tracer is still flushing after {_FLUSH_LIMIT_S} s, so serving goes on meanwhile",
            )

    def disown(self) -> None:
        markers.forget()
