"""What runs on every call: scopes, the clock and the writing of records. Policy stays out of it.

It is the C module that `native` builds into, or else `twin`, which is the same in Python.
"""

import importlib
import os
from typing import TYPE_CHECKING

from gpuprof_auto.settings.options import wants_pure_python

why_not_native: str | None = "GPUPROF_PURE_PYTHON is set" if wants_pure_python(os.environ) else None
if why_not_native is None:
    try:
        _chosen = importlib.import_module(f"{__name__}._native")
    except ImportError:
        why_not_native = "the native core was not built for this Python: reinstall with a C compiler"

if TYPE_CHECKING or why_not_native:
    from gpuprof_auto.inside.core.twin import *  # noqa: F403
else:
    globals().update((name, value) for name, value in vars(_chosen).items() if not name.startswith("_"))
