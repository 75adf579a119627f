"""Real vLLM servers, started as docs/vllm.md says. `make test-vllm` runs this."""

import contextlib
import copy
import importlib.util
import itertools
import json
import os
import random
import re
import secrets
import select
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import servers
from servers import Server, eventually

import tensorwire as tw

pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="run `make test-vllm`"),
]

BLOCK = 32
# Well within prefill's ttl, so that expiry cannot be what freed the blocks.
SOON = 60
_seeds = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """vLLM's own ports have no authentication."""
    if any(name != "lo" for _, name in socket.if_nameindex()):
        if "MODEL" in os.environ:
            pytest.fail("the network namespace has more than loopback")
        pytest.skip("needs a network namespace of its own: run `make test-vllm`")


def prompt(length):
    """Random tokens that then repeat, so the next ones depend on the blocks of the first."""
    tokens = random.Random(next(_seeds)).sample(range(1000, 20000), length - 6)
    return tokens + tokens[:6]


def greedy(tokens, **more):
    fixed = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": tokens, "logprobs": 0} | fixed | more


def answer(server, body, path="/v1/completions"):
    """Each choice's tokens with their log probabilities, which show even a little wrong cache."""
    return [
        (choice["token_ids"], (choice["logprobs"] or {}).get("token_logprobs", []))
        for choice in server.post(body, path)["choices"]
    ]


class Cluster:
    def __init__(self, logs, stack):
        self.logs, self.numbers = logs, itertools.count()
        kept = {k: v for k, v in os.environ.items() if not re.match("TENSORWIRE_(?!LIBRARY)", k)}
        self.environment = kept | servers.SETTINGS | {"TENSORWIRE_TOKEN": secrets.token_hex(16)}
        stack.enter_context(self.start(servers.NODE, 7470)).until_ready()
        self.prefill = stack.enter_context(self.start(servers.PREFILL, 8100))
        self.proxy = stack.enter_context(self.start(servers.PROXY, 8000))

    def start(self, command, port, **settings):
        log = self.logs / f"{next(self.numbers)}-{port}.log"
        return Server(command, port, log, self.environment | settings)

    @contextlib.contextmanager
    def decoder(self, command, **settings):
        with self.start(command, 8200, **settings) as decode:
            for server in (self.prefill, self.proxy, decode):
                server.until_ready()
            yield decode

    def alone(self, body, path="/v1/completions"):
        """What one engine answers, with nothing cached."""
        choices = answer(self.prefill, body | {"cache_salt": secrets.token_hex(8)}, path)
        return [(tokens, pytest.approx(logprobs, abs=1e-3)) for tokens, logprobs in choices]

    def prefilled(self, body):
        """The request as a proxy would pass it on."""
        first = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        params = self.prefill.post(first)["kv_transfer_params"]
        eventually(self.prefill.holds_blocks, SOON)
        return body | {"kv_transfer_params": params}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("servers"), stack)


@pytest.fixture
def no_block_leaks(cluster, decode):
    yield
    for server in (decode, cluster.prefill):
        if server.status == 0:
            eventually(lambda server=server: not server.holds_blocks(), SOON)


@pytest.mark.parametrize(
    ("stages", "named"), [(2, "pipeline_parallel_size"), (1, "SlidingWindowSpec")]
)
def test_an_engine_whose_blocks_it_cannot_move_does_not_start(stages, named, monkeypatch):
    for name, value in servers.SETTINGS.items():
        monkeypatch.setenv(name, value)
    import torch
    from vllm.config import KVTransferConfig
    from vllm.v1.kv_cache_interface import SlidingWindowSpec

    from tensorwire.vllm import TensorwireConnector

    parallel = SimpleNamespace(
        pipeline_parallel_size=stages,
        decode_context_parallel_size=1,
        prefill_context_parallel_size=1,
    )
    config = SimpleNamespace(kv_transfer_config=KVTransferConfig(), parallel_config=parallel)
    spec = SlidingWindowSpec(
        block_size=BLOCK, num_kv_heads=1, head_size=64, dtype=torch.float32, sliding_window=128
    )
    cache = SimpleNamespace(kv_cache_groups=[SimpleNamespace(kv_cache_spec=spec)])
    with pytest.raises(tw.Unsupported, match=named):
        TensorwireConnector(config, None, cache)


@pytest.mark.usefixtures("no_block_leaks")
class AnyDecoder:
    def test_the_manuals_request_is_answered_from_loaded_blocks(self, cluster, decode):
        def shell(command):
            return subprocess.check_output(command, shell=True, text=True)

        with decode.logging(rf"loaded \d+ bytes .* over \['{self.transport}'\]"):
            with decode.expecting(computed=1, loaded=4):
                assert "Paris" in json.loads(shell(servers.ASK))["choices"][0]["text"]
            assert 'source="external_kv_transfer"} 4.0' in shell(servers.SHOW_METRICS)

    def test_it_gives_a_lone_engines_tokens_without_prefilling(self, cluster, decode):
        body = greedy(prompt(309), max_tokens=16)
        with decode.expecting(computed=1, loaded=308):
            assert answer(cluster.proxy, body) == cluster.alone(body)

    def test_concurrent_requests_each_get_their_own_blocks(self, cluster, decode):
        lengths = [BLOCK - 1, BLOCK, BLOCK + 1, BLOCK + 2, 2 * BLOCK + 1, 100]
        bodies = [greedy(prompt(length)) for length in lengths]
        with ThreadPoolExecutor(len(bodies)) as pool:
            with decode.expecting(computed=len(lengths), loaded=sum(lengths) - len(lengths)):
                answers = list(pool.map(lambda body: answer(cluster.proxy, body), bodies))
            assert answers == list(pool.map(cluster.alone, bodies))

    def test_after_a_prefix_hit_only_the_tail_is_loaded(self, cluster, decode):
        head = prompt(3 * BLOCK + 5)
        cluster.proxy.post(greedy(head, max_tokens=1))
        body = greedy(head + prompt(40))
        with decode.expecting(computed=1, cached=3 * BLOCK, loaded=44):
            assert answer(cluster.proxy, body) == cluster.alone(body)
        with decode.expecting(computed=1, cached=3 * BLOCK):
            cluster.proxy.post(greedy(head[: 3 * BLOCK + 1], max_tokens=1))

    def test_a_request_aborted_in_mid_load_leaks_no_block(self, cluster, decode):
        body = cluster.prefilled(greedy(prompt(100)))
        cluster.prefill.signal(signal.SIGSTOP)
        try:
            with decode.logging("cannot load the blocks .*Cancelled"), decode.asking(body):
                eventually(decode.holds_blocks, SOON)
            eventually(lambda: not decode.holds_blocks(), SOON)
        finally:
            cluster.prefill.signal(signal.SIGCONT)

    def test_a_request_that_decode_rejects_frees_prefills_blocks(self, cluster, decode):
        decode.post(cluster.prefilled(greedy(prompt(40), max_tokens=5000)), status=400)


class TestThreeRanksThatDoNotRecompute(AnyDecoder):
    transport = "shm"

    @pytest.fixture(scope="class")
    @classmethod
    def decode(cls, cluster):
        command = servers.DECODE.replace('"recompute"', '"fail"') + " --tensor-parallel-size 3"
        with cluster.decoder(command) as decode:
            yield decode

    def test_a_malformed_ticket_is_an_error(self, cluster, decode):
        params = {"do_remote_prefill": True, "tensorwire": {"secret": ["x"]}}
        with decode.logging("`secret` must be"):
            decode.post(greedy(prompt(40), kv_transfer_params=params), status=500)

    def test_a_guessed_secret_reads_nothing(self, cluster, decode):
        body = cluster.prefilled(greedy(prompt(40)))
        guess = copy.deepcopy(body)
        guess["kv_transfer_params"]["tensorwire"]["secret"] = "0" * 32
        with decode.logging("cannot load .*NotFound"):
            decode.post(guess, status=500)
        with decode.expecting(computed=1, loaded=39):
            assert answer(decode, body) == cluster.alone(greedy(body["prompt"]))

    def test_a_ticket_cannot_name_an_address(self, cluster, decode):
        body = cluster.prefilled(greedy(prompt(40)))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            altered = copy.deepcopy(body)
            address = "{}:{}".format(*listener.getsockname())
            altered["kv_transfer_params"]["tensorwire"]["senders"] = [address]
            with decode.logging("`senders` must be"):
                decode.post(altered, status=500)
            assert not select.select([listener], [], [], 0)[0]
        with decode.expecting(computed=1, loaded=39):
            assert answer(decode, body) == cluster.alone(greedy(body["prompt"]))

    def test_a_ticket_does_not_serve_another_prompt(self, cluster, decode):
        body = cluster.prefilled(greedy(prompt(40)))
        with decode.logging("the prompt.* differs"):
            decode.post(body | {"prompt": prompt(40)}, status=500)


@pytest.mark.usefixtures("no_block_leaks")
class TestAnotherCache:
    @pytest.fixture(scope="class")
    @classmethod
    def decode(cls, cluster):
        with cluster.decoder(servers.DECODE + " --block-size 64 --dtype bfloat16") as decode:
            yield decode

    def test_it_is_refused_with_the_fields_named(self, cluster, decode):
        named = (
            "'dtype' is 'torch.float32' on prefill and 'torch.bfloat16' here; "
            "'block_size' is '32' on prefill and '64' here"
        )
        with decode.logging(named), decode.expecting(computed=12):
            cluster.proxy.post(greedy(prompt(12), max_tokens=1))


class TestOverTcp(AnyDecoder):
    transport = "tcp"

    @pytest.fixture(scope="class")
    @classmethod
    def decode(cls, cluster):
        with cluster.decoder(servers.DECODE, TENSORWIRE_TRANSPORTS="tcp") as decode:
            yield decode


class TestOverShm(AnyDecoder):
    transport = "shm"

    @pytest.fixture(scope="class")
    @classmethod
    def decode(cls, cluster):
        with cluster.decoder(servers.DECODE) as decode:
            yield decode

    def test_a_chat_is_handed_over(self, cluster, decode):
        body = greedy(None, messages=[{"role": "user", "content": "Name three colours."}])
        del body["prompt"], body["logprobs"]
        length = cluster.prefill.post({"messages": body["messages"]}, "/tokenize")["count"]
        path = "/v1/chat/completions"
        with decode.expecting(computed=1, loaded=length - 1):
            assert answer(cluster.proxy, body, path) == cluster.alone(body, path)

    def test_several_samples_share_one_load(self, cluster, decode):
        body = greedy(prompt(2 * BLOCK + 2))
        with decode.expecting(computed=1 + 2, cached=2 * BLOCK, loaded=2 * BLOCK + 1):
            samples = answer(cluster.proxy, body | {"n": 2, "temperature": 1, "top_k": 1})
        assert samples == 2 * cluster.alone(body)

    def test_a_batch_of_prompts_goes_to_decode_alone(self, cluster, decode):
        body = greedy([prompt(20), prompt(30)])
        with decode.expecting(computed=50):
            assert answer(cluster.proxy, body) == cluster.alone(body)

    def test_a_client_that_leaves_a_stream_leaks_no_block(self, cluster, decode):
        before = decode.metric("generation_tokens_total")
        with cluster.proxy.asking(greedy(prompt(40), stream=True, max_tokens=900)) as connection:
            with connection.getresponse() as reply:
                assert reply.readline().startswith(b"data: {")
            eventually(decode.holds_blocks, SOON)
        eventually(lambda: not decode.holds_blocks(), SOON)
        assert decode.metric("generation_tokens_total") < before + 900

    def test_the_proxy_passes_errors_on(self, cluster, decode):
        assert "JSON object" in cluster.proxy.post([], status=400)
        assert "1024" in cluster.proxy.post(greedy(prompt(2000)), status=400)

    def test_with_prefill_killed_after_its_reply_decode_recomputes(self, cluster, decode):
        """Comes last, as it ends the server that all share."""
        body = greedy(prompt(100))
        expected, body = cluster.alone(body), cluster.prefilled(body)
        cluster.prefill.kill()
        with decode.logging("cannot load .*(NotFound|PeerLost)"), decode.expecting(computed=100):
            assert answer(decode, body) == expected
        assert "8100" in cluster.proxy.post(body, status=502)
