"""Runs the commands of docs/vllm.md, and talks to the servers that they start."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

from samples import ROOT

PATIENCE = 600

_BLOCKS = re.findall(r"^```sh\n(.*?)\n```", (ROOT / "docs/vllm.md").read_text(), re.S | re.M)
NODE, PREFILL, DECODE, PROXY = (part.removesuffix(" &") for part in _BLOCKS[0].split("\n\n"))
ASK, SHOW_METRICS = _BLOCKS[1].split("\n\n")

OPTIONS = (
    "--host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 1024 --max-num-seqs 4 "
    "--block-size 32 --kv-cache-memory-bytes 134217728 --gpu-memory-utilization 0.1 "
    '--compilation-config {"custom_ops":["none"]} --worker-cls torch_kernels.CPUWorker'
)
SETTINGS = {
    "OPTIONS": OPTIONS,
    "PYTHONPATH": f"{Path(__file__).parent}:{os.environ.get('PYTHONPATH', '')}",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "TENSORWIRE_STALL_TIMEOUT": "120",
}


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.1)


class Server:
    """A shell command that listens on `port`, with all the processes that it starts."""

    def __init__(self, command, port, log, environment):
        self.port, self.log, self.status = port, log, 0
        with log.open("w") as output:
            self.process = subprocess.Popen(
                ["sh", "-c", f"exec {command}"],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.process.terminate()
            assert self.process.wait(PATIENCE) == self.status, self.log.read_text()[-8000:]
        finally:
            with contextlib.suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.status = -signal.SIGKILL
        self.process.wait()

    def until_ready(self):
        def listens():
            assert self.process.poll() is None, self.log.read_text()[-8000:]
            with contextlib.suppress(ConnectionError), contextlib.closing(self._connection()) as c:
                c.connect()
                return True

        eventually(listens)
        return self

    def _connection(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    @contextlib.contextmanager
    def asking(self, body, path="/v1/completions"):
        """Sends a request, and hangs up at the end of the block."""
        with contextlib.closing(self._connection()) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            yield connection

    def post(self, body, path="/v1/completions", status=200):
        with self.asking(body, path) as connection:
            reply = connection.getresponse()
            text = reply.read().decode()
        assert reply.status == status, text + self.log.read_text()[-8000:]
        return json.loads(text) if status == 200 else text

    def metric(self, name, label=""):
        with contextlib.closing(self._connection()) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        (value,) = re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", text, re.M)
        return float(value)

    def holds_blocks(self):
        return self.metric("kv_cache_usage_perc") > 0

    @contextlib.contextmanager
    def expecting(self, *, computed, cached=0, loaded=0):
        """Where vLLM's own metrics must say that the block's prompt tokens came from."""
        expected = {
            "local_compute": computed,
            "local_cache_hit": cached,
            "external_kv_transfer": loaded,
        }

        def totals():
            name = "prompt_tokens_by_source_total"
            return {source: self.metric(name, f'source="{source}"') for source in expected}

        before = totals()
        yield
        eventually(
            lambda: sum(totals().values()) >= sum((*before.values(), *expected.values())), 30
        )
        assert {source: total - before[source] for source, total in totals().items()} == expected

    @contextlib.contextmanager
    def logging(self, pattern):
        start = len(self.log.read_text())
        yield
        eventually(lambda: re.search(pattern, self.log.read_text()[start:]), 30)
