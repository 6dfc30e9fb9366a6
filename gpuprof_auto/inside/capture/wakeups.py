"""Ways to get back onto the stepping thread when no further step comes. Only it can stop a recording."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable

Callback = Callable[[], object]

_this_thread = threading.local()


class _Farewell:
    """Lives in a thread's locals, which the thread frees itself as its last act."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._home = (os.getpid(), threading.get_ident())

    def __del__(self) -> None:
        # After a fork and at exit, the locals of other threads are freed for them.
        if not sys.is_finalizing() and self._home == (os.getpid(), threading.get_ident()):
            self._callback()


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def call_when_thread_ends(callback: Callback) -> None:
    """Asking again for the same thread and callback adds nothing."""
    farewells = vars(_this_thread).setdefault("farewells", {})
    if callback in farewells:
        return
    farewells[callback] = _Farewell(callback)
    if on_main_thread():
        atexit.register(callback)
        if multiprocessing_util := sys.modules.get("multiprocessing.util"):
            multiprocessing_util.Finalize(None, callback, exitpriority=0)  # its forked children skip atexit


class _MainThreadTicker:
    """Calls back on the main thread once a second, between two bytecodes, with no signal to disturb it."""

    def __init__(self) -> None:
        # The interpreter holds no reference to a pending call, so there is one ticker, which never dies.
        self._pending_call = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._tick)
        self._is_pending = False
        self._callback: Callback = bool
        self._stopped = threading.Event()

    def start(self, callback: Callback) -> None:
        self._callback, self._stopped = callback, threading.Event()
        threading.Thread(target=self._run, args=(self._stopped,), name="gpuprof-ticker", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, stopped: threading.Event) -> None:
        while not stopped.wait(1):
            if not self._is_pending:
                self._is_pending = True
                ctypes.pythonapi.Py_AddPendingCall(self._pending_call, None)

    def _tick(self, _: object) -> int:
        self._is_pending = False
        self._callback()
        return 0


ticker = _MainThreadTicker()
