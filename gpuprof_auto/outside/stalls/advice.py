"""What to do about each cause of a stall."""

AFTER_STALLS = {
    "gc": "Call gc.freeze() once the server is warm, or raise the thresholds with gc.set_threshold().",
    "compile": "Warm these shapes up before taking traffic; TORCH_LOGS=recompiles says why torch compiles.",
    "cpu_starved": "See what else runs on its cores, and check the container's CPU limit.",
    "prefill": "Use smaller prefill chunks, mix them with decode, or serve prefill from other GPUs.",
    "stopped": "Find out what stopped it: a signal, a debugger, or the freezing of its container.",
    "cache_full": "Give the KV cache more memory, or admit fewer or shorter requests.",
    "waiting": "See which rank began it: gpuprof ranks RUN, with one folder for each node.",
    "unknown": "If it recurs, capture the steps after it: gpuprof capture RUN any:3:slower=2x",
    "hang": "See which rank the others wait for: gpuprof status RUN",
}
