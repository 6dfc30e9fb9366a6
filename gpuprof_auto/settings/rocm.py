"""The ROCm libraries under which tracing is known to hang a server.

Only the loaded ones count: torch's wheels bring their own, whatever is installed.
"""

import ctypes
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

# Kineto starts AMD's tracer even if it is asked for the CPU alone.
TRACING_ACTIVITIES = frozenset({"CPU", "GPU", "RPD"})

# ROCm 7.2.0, as HIP numbers itself and as its file is named. HIP is 7.2.53211 from ROCm 7.2.1 on.
_HANGING_HIP = ("7.2.26015", "7.2.70200")
_HANGING_SDK = "1.3.2"
_LIBRARY = re.compile(r" (/.*/lib(amdhip64|rocprofiler-sdk)\.so\.?([\d.]*))(?: \(deleted\))?$")


def known_hang(may_start_hip: bool = False) -> str | None:
    """Why a capture can hang this process, if it can."""
    may_call_hip = may_start_hip or getattr(sys.modules.get("torch.cuda"), "is_initialized", lambda: False)()
    built_with = (getattr(sys.modules.get("torch.version"), "hip", None) or "").partition("-")[0]
    hip_versions = {}
    for path, name, in_name in _loaded_libraries():
        if name == "amdhip64":
            hip_versions[path] = (may_call_hip and _ask_hip(path)) or _if_whole(in_name) or built_with
        elif (_ask_sdk(path) or in_name) == _HANGING_SDK and _interposes_queues():
            return f"rocprofiler-sdk {_HANGING_SDK} ({path}) can hang the GPU's queues once a trace starts"
    for source, version in (hip_versions or {"torch's build": built_with}).items():
        if version in _HANGING_HIP:
            return f"ROCm 7.2.0 ({source}) can deadlock when a graph is replayed during a trace"
    return None


def refusal(activities: frozenset[str], is_forced: bool) -> str | None:
    if not is_forced and activities & TRACING_ACTIVITIES and (hang := known_hang()):
        return f"{hang}: use another version, or give --force to capture anyway"
    return None


def _loaded_libraries() -> list[tuple[str, str, str]]:
    """Each one's path, name and the version in that name."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return []
    matches = (_LIBRARY.search(line) for line in lines if "libamdhip64" in line or "librocprofiler" in line)
    return sorted({(match[1], match[2], match[3]) for match in matches if match})


def _if_whole(version: str) -> str | None:
    return version if version.count(".") == 2 else None


def _ask_hip(path: str) -> str | None:
    """The call starts HIP."""
    number = ctypes.c_int()
    with suppress(OSError, AttributeError):
        if ctypes.CDLL(path, os.RTLD_NOLOAD).hipRuntimeGetVersion(ctypes.byref(number)) == 0:
            return f"{number.value // 10**7}.{number.value // 10**5 % 100}.{number.value % 10**5}"
    return None


def _ask_sdk(path: str) -> str | None:
    parts = [ctypes.c_uint32() for _ in range(3)]
    with suppress(OSError, AttributeError):
        if ctypes.CDLL(path, os.RTLD_NOLOAD).rocprofiler_get_version(*map(ctypes.byref, parts)) == 0:
            return ".".join(str(part.value) for part in parts)
    return None


def _interposes_queues() -> bool:
    """That is where it hangs. vLLM's images switch it off."""
    return os.environ.get("ROCPROFILER_QUEUE_INTERPOSITION", "").lower() not in ("0", "false", "off", "no")
