"""Stand-ins for what vLLM gives the connector's two halves: requests, and paged caches."""

import itertools
import time
from types import SimpleNamespace

import numpy as np

import doubles
import tensorwire as tw
from samples import pattern
from tensorwire._vllm.scheduler import Scheduler
from tensorwire._vllm.worker import Options, Worker

LAYERS, BLOCKS, BLOCK, CONTENT = 3, 16, 16, 128
UNTOUCHED = -1
CACHE = {"model": "m", "dtype": "torch.int32", "block_size": str(BLOCK), "layout": "LBHNC"}
_numbers = itertools.count()


def request(length, params, **fields):
    defaults = {
        "request_id": f"request-{next(_numbers)}",
        "prompt_token_ids": list(range(length)),
        "num_prompt_tokens": length,
        "num_computed_tokens": length,
        "kv_transfer_params": params,
        "prompt_is_token_ids": None,
        "prompt_embeds": None,
        "lora_request": None,
        "mm_features": [],
    }
    return SimpleNamespace(**defaults | fields)


def producer(cache=CACHE):
    return Scheduler(cache, produces=True, consumes=False)


def consumer(cache=CACHE):
    return Scheduler(cache, produces=False, consumes=True)


def prefill(length, ids, **fields):
    """The parameters of prefill's reply, and its workers' plan."""
    scheduler = producer()
    params = scheduler.finished(
        request(length, {"do_remote_decode": True}, **fields), ids, well=True
    )
    return params, scheduler.take_plan()


def admit(scheduler, request, ids, local_tokens=0):
    """Schedules a new request as vLLM does, and gives the workers' plan."""
    scheduler.add(request)
    scheduler.allocated(request, ids, scheduler.loadable_tokens(request, local_tokens))
    return scheduler.take_plan()


class Rank:
    """A worker with its heads of `full`, or with an empty cache of that shape."""

    def __init__(
        self, address, *, filled, heads=2, rank=0, size=1, pages=1, device=None, **options
    ):
        self.full = pattern((LAYERS, BLOCKS, pages, heads, BLOCK // pages, CONTENT))
        first = rank * heads // size
        self.mine = self.full[:, :, :, first : first + max(1, heads // size)]
        self.cache = self.mine.copy() if filled else np.full_like(self.mine, UNTOUCHED, order="C")
        layers = [layer.reshape(-1, *layer.shape[2:]) for layer in self.cache]
        self.memory = None
        if device:
            self.memory = doubles.Memory(device, self.cache.nbytes)
            self.memory.write(0, self.cache)
            shape = LAYERS, *layers[0].shape
            whole = tw.from_pointer(self.memory.address, shape, "int32", device)
            layers = [whole[layer] for layer in range(LAYERS)]
        options = Options.parse({"address": address, "wait": 100} | options)
        self.worker = Worker(layers, options, blocks=BLOCKS, heads=heads, rank=rank, size=size)

    def next_ended(self, finished=()):
        while not ((ended := self.worker.poll(finished)).sent or ended.loaded):
            time.sleep(0.002)
        return ended

    def holds(self, ids, prefills_ids):
        """Whether exactly these blocks have been written, with those of prefill."""
        expected = np.full_like(self.cache, UNTOUCHED)
        expected[:, ids] = self.mine[:, prefills_ids]
        held = self.cache.tobytes() if self.memory is None else self.memory.read()
        return held == expected.tobytes()
