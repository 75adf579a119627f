"""Stand-ins for what vLLM gives the connector's two halves: requests, and paged caches."""

import contextlib
import itertools
import time
from types import SimpleNamespace

import numpy as np

import doubles
import tensorwire as tw
from samples import pattern
from tensorwire._vllm.scheduler import Scheduler
from tensorwire._vllm.worker import Ended, Options, Worker

LAYERS, BLOCKS, BLOCK, CONTENT = 3, 16, 16, 128
UNTOUCHED = -1
CACHE = {"model": "m", "dtype": "torch.int32", "block_size": str(BLOCK), "layout": "LBHNC"}
SENDERS = ["00000000000000a0", "00000000000000a1"]
LENGTH, THEIRS, OURS = 4 * BLOCK + 1, [7, 2, 9, 4], [5, 11, 1, 3]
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


def producer(senders=SENDERS):
    return Scheduler(CACHE, senders, produces=True, consumes=False)


def consumer(cache=CACHE):
    return Scheduler(cache, ["00000000000000d0"], produces=False, consumes=True)


def prefill(length, ids, senders=SENDERS, **fields):
    """The parameters of prefill's reply, and its workers' plan."""
    scheduler = producer(senders)
    params = scheduler.finished(
        request(length, {"do_remote_decode": True}, **fields), ids, well=True
    )
    return params, scheduler.take_plan()


def admit(scheduler, request, ids, local_tokens=0):
    """Schedules a new request as vLLM does, and gives the workers' plan."""
    scheduler.add(request)
    scheduler.allocated(request, ids, scheduler.loadable_tokens(request, local_tokens))
    return scheduler.take_plan()


class HandOff:
    """The plans of both sides for one prompt, and what their workers may report.

    `altered` are the fields of the ticket that a client replaces on the way.
    """

    def __init__(self, sender_ids, local_blocks=0, **altered):
        self.params, self.sending = prefill(LENGTH, THEIRS, sender_ids)
        self.params["tensorwire"] |= altered
        asked = request(LENGTH, self.params)
        self.loading = admit(consumer(), asked, OURS, local_blocks * BLOCK)
        self.sent = Ended(sent={self.sending.sends[0].request_id})
        self.loaded = Ended(loaded={asked.request_id})
        self.failed = Ended(loaded={asked.request_id}, failed={asked.request_id})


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
        self.worker = Worker(
            layers, options, blocks=BLOCKS, heads=heads, rank=rank, size=size, produces=filled
        )
        self.id = self.worker.peer.id

    def next_ended(self, finished=()):
        while not ((ended := self.worker.poll(finished)).sent or ended.loaded):
            time.sleep(0.002)
        return ended

    def load(self, hand_off):
        """Starts with an empty cache, and gives what the worker reports."""
        self.cache[:] = UNTOUCHED
        self.worker.start_loads(hand_off.loading)
        return self.next_ended()

    def holds(self, ids, prefills_ids):
        """Whether exactly these blocks have been written, with those of prefill."""
        expected = np.full_like(self.cache, UNTOUCHED)
        expected[:, ids] = self.mine[:, prefills_ids]
        held = self.cache.tobytes() if self.memory is None else self.memory.read()
        return held == expected.tobytes()


@contextlib.contextmanager
def ranks_of(address):
    """Gives a function that makes ranks. At the end, none may have anything left to report."""
    with contextlib.ExitStack() as stack:
        made = []

        def make(**options):
            made.append(Rank(address, **options))
            stack.callback(made[-1].worker.close)
            return made[-1]

        yield make
        assert [one.worker.poll() for one in made] == [Ended()] * len(made)


def hand_over(senders, loader):
    """One hand-off that must succeed, with the right bytes."""
    hand_off = HandOff([sender.id for sender in senders])
    for sender in senders:
        sender.worker.start_sends(hand_off.sending)
    assert loader.load(hand_off) == hand_off.loaded
    assert loader.holds(OURS, THEIRS)
    for sender in senders:
        assert sender.next_ended() == hand_off.sent
    return hand_off
