"""Running an engine's server in its own environment, and talking to it."""

import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tests.engines.downloads import ENVIRONMENTS
from tests.support.programs import clean_environment

ADMIN_KEY = "admin-key-of-a-test"


def loopback_environment(name, search_path=(), **variables):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through tests/engines/loopback.sh"
    return clean_environment(
        PATH=f"{ENVIRONMENTS / name / 'bin'}:{os.environ['PATH']}",
        PYTHONPATH=":".join(map(str, [*search_path, ENVIRONMENTS.parent])),
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        no_proxy="127.0.0.1",
        **variables,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1] % 20000 + 10000  # SGLang derives other ports by adding to it


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log

    def call(self, path, body=None, **headers):
        headers |= {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as reply:
            return reply.read()

    def metric(self, name, **labels):
        """The sum of the engine's own counters that have these labels."""
        samples = re.findall(rf"^{name}{{(.*)}} (\S+)$", self.call("/metrics").decode(), re.MULTILINE)
        assert samples, f"there is no {name}"
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(int(float(value)) for found, value in samples if all(label in found for label in wanted))

    def wait_for(self, text, seconds=400):
        deadline = time.monotonic() + seconds
        while text not in self.log.read_text(errors="replace"):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-5000:]
            time.sleep(0.2)

    def stop(self):
        self.process.terminate()
        return self.process.wait(120)


@contextmanager
def traffic(request, clients=2):
    """Gives the list of answers so far. A request that fails is raised at the end."""
    done, answers = threading.Event(), []

    def keep_asking():
        while not done.is_set():
            answers.append(answer := request())
            assert answer

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield answers
        finally:
            done.set()
    for client in asking:
        client.result()


@contextmanager
def running(server_type, command, environment, folder, port, ready_text):
    log = folder / f"server-{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=output, stderr=output, start_new_session=True
        )
    try:
        server = server_type(process, port, log)
        server.wait_for(ready_text)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
