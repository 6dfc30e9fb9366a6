"""Makes a CPU build of torch answer as if it had a GPU, and logs what it is asked."""

# Each double is checked against the signature of the real function that it replaces.
_DOUBLE = """
    import inspect, os, pickle, torch

    free_bytes = 80_000_000_000

    def log(*words):
        with open("gpu.log", "a") as file:
            print(*words, file=file)

    def double(owner, name, function, real=None):
        signature = inspect.signature(real or getattr(owner, name))

        def checked(*args, **kwargs):
            signature.bind(*args, **kwargs)
            return function(*args, **kwargs)

        setattr(owner, name, checked)

    def dump(filename):
        log("snapshot")
        with open(filename, "wb") as file:
            pickle.dump({"segments": [], "device_traces": [[]]}, file)

    gpu = torch.KIND
    double(gpu, "is_initialized", lambda: True)
    double(gpu, "current_device", lambda: 0)
    double(gpu, "is_current_stream_capturing", lambda: False)
    double(gpu, "synchronize", lambda: log("sync"))
    double(gpu, "mem_get_info", lambda: (free_bytes, 80_000_000_000))
    double(gpu.memory, "_dump_snapshot", dump)
    history = getattr(gpu.memory, "_record_memory_history_impl", None)
    double(gpu.memory, "_record_memory_history", lambda **options: log("history", *options.values()), history)
    double(torch.cuda.profiler, "start", lambda: log("cudaProfilerStart"))
    double(torch.cuda.profiler, "stop", lambda: log("cudaProfilerStop"))
    torch._C._cuda_hasPrimaryContext = lambda device: True
"""


def gpu_double(kind="cuda"):
    return _DOUBLE.replace("KIND", kind)


def gpu_log(project):
    return (project.path / "gpu.log").read_text().splitlines()
