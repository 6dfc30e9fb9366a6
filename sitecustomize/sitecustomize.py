"""Starts gpuprof in every Python process whose PYTHONPATH names this folder.

Any interpreter may load this file, so its syntax stays valid back to Python 2.7.
"""

import os
import sys


def _start_gpuprof():
    if os.environ.get("GPUPROF_DISABLE", "").strip().lower() in ("1", "true", "yes", "y", "on"):
        return
    try:
        from gpuprof_auto.inside.session import bootstrap

        bootstrap()
    except Exception as error:
        _say("gpuprof: warning: %s runs unprofiled: %s\n" % (sys.executable, error))


def _say(line):
    try:  # unbuffered, since text that is left in sys.stderr changes the exit status
        os.write(sys.stderr.fileno(), line.encode("utf-8", "replace"))
    except (AttributeError, OSError, ValueError):
        return


def _run_next_sitecustomize():
    here = os.path.dirname(os.path.realpath(__file__))
    search_path = sys.path[:]
    # Children find us through PYTHONPATH; this process has no more use for the entry.
    sys.path[:] = [entry for entry in search_path if os.path.realpath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import in progress looks it up


try:
    _run_next_sitecustomize()  # first, since it may be what makes gpuprof importable
finally:
    _start_gpuprof()
