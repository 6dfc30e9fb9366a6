"""What vLLM and SGLang call in each of their processes, wherever this package is installed."""

import os


def start() -> None:
    if not os.environ.get("GPUPROF_DIR", "").strip():
        return
    from gpuprof_auto.inside.guard import describe_error
    from gpuprof_auto.inside.session import start_as_plug_in
    from gpuprof_auto.inside.stderr import say

    try:
        start_as_plug_in()
    except Exception as error:  # vLLM would not start
        say(f"warning: process {os.getpid()} runs unprofiled: {describe_error(error)}")
