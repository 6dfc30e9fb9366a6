"""The stack of a process that cannot give its own, if py-spy is installed. It only reads memory."""

import json
import subprocess
from contextlib import suppress

_DEEPEST = 40
_TIMEOUT_S = 2


def read_stack(pid: int, thread: int, holds_gil: bool) -> str | None:
    command = ["py-spy", "dump", "--nonblocking", "--json", "--pid", str(pid)]
    with suppress(OSError, subprocess.SubprocessError, ValueError, LookupError):
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S, check=True
        )
        threads = json.loads(done.stdout)
        frames = max(threads, key=lambda one: (holds_gil and one["owns_gil"], one["thread_id"] == thread))[
            "frames"
        ]
        shown = (
            f
            for f in frames
            if "gpuprof_auto/" not in f["filename"] and not f["filename"].startswith("<gpuprof")
        )
        lines = [f"{'/'.join(f['filename'].split('/')[-3:])}:{f['line']} {f['name']}" for f in shown]
        return "\n".join(lines[:_DEEPEST]) or None
    return None
