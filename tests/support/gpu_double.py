"""Makes a CPU build of torch answer as if it had a GPU, and logs what it is asked."""

# Each double is checked against the signature of the real function that it replaces.
_DOUBLE = """
    import inspect, os, pickle, torch

    free_bytes, is_capturing = 80_000_000_000, False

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

    class Event:
        # The GPU is one step behind the host, and every step takes it 7 ms.
        made = records = 0
        def __init__(self): Event.made += 1
        def record(self):
            assert not is_capturing
            self.number = Event.records = Event.records + 1
        def query(self):
            assert not is_capturing
            return self.number <= Event.records - 2
        def elapsed_time(self, end):
            assert self.query() and end.query()
            return 7.0

    gpu = torch.KIND
    double(gpu, "Event", lambda enable_timing: Event(), lambda enable_timing=False, blocking=False: None)
    double(gpu, "is_initialized", lambda: True)
    double(gpu, "current_device", lambda: 0)
    double(gpu, "is_current_stream_capturing", lambda: is_capturing)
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
