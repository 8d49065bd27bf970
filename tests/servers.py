"""Servers that tests start on 127.0.0.1."""

import json
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
from conftest import write
from prometheus_client.parser import text_string_to_metric_families

from sim_kernels import paged_attention


@dataclass
class Serving:
    process: subprocess.Popen
    url: str
    folder: Path

    def post(self, route="/v1/completions", **body):
        return httpx.post(self.url + route, json=body, timeout=30)

    def metric(self, name):
        families = text_string_to_metric_families(httpx.get(self.url + "/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def stop(self, how=signal.SIGINT):
        """Returns its exit status, and the summary that it saved."""
        self.process.send_signal(how)
        status = self.process.wait(60)
        return status, json.loads((self.folder / "summary.json").read_text())

    @property
    def log(self):
        return self.folder.with_suffix(".log").read_text()


@contextmanager
def serving(scenario, *flags, folder="served"):
    folder = Path(folder).absolute()
    path = scenario if isinstance(scenario, Path) else write(folder.with_suffix(".yaml"), scenario)
    command = [sys.executable, "-m", "sim", "serve", path, "--port", 0, "--out", folder, "--no-dashboard", *flags]
    with folder.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log, text=True)
    with process:
        try:
            yield Serving(process, re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0], folder)
        finally:
            process.kill()


@contextmanager
def mock(answer):
    """`answer(path, body, headers)` gives a status and a text or a document."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
            status, content = answer(self.path, body, self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):  # the client left
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def dask_cluster():
    """A real scheduler and two workers. Gives its address, and one worker's process."""
    from distributed import Client

    file = Path("dask.json").absolute()
    flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    processes = []

    def start(*args):
        processes.append(subprocess.Popen([sys.executable, "-m", "dask", *args, *flags], stderr=subprocess.DEVNULL))

    try:
        start("scheduler", "--port", "0")
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        for _ in range(2):
            start("worker", "--nthreads", "1", "--no-nanny")
        address = json.loads(file.read_text())["address"]
        with Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes[1]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def bf16_by_batch(q, k_cache, v_cache, **lengths):
    """Attention whose input and output are off by a bf16 rounding, in a way that the batch's shape decides."""
    rng = np.random.default_rng([len(q), len(lengths["seq_lens"])])

    def rounded(x):
        return (x * (1 + rng.uniform(-(2**-8), 2**-8, x.shape))).astype(np.float32)

    return rounded(paged_attention(rounded(q), k_cache, v_cache, **lengths))
