"""A worker's half: moves one rank's heads between its paged cache and the other engine's.

A request's key has the shape [layers, pages, KV heads, tokens, content] whatever the number of
ranks. A prefill rank sends its shard of that, unlisted, and decode ranks ask it directly.
"""

import functools
import inspect
import logging
import math
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import tensorwire as tw
from tensorwire._vllm.contacts import Contacts, Found, publish_contact
from tensorwire._vllm.routes import Route, heads_of, routes
from tensorwire._vllm.scheduler import Plan, Transfer

logger = logging.getLogger("tensorwire.vllm")

# The device is the cache's, and a token would show in the configuration that vLLM logs.
_CONNECT_OPTIONS = sorted(inspect.signature(tw.connect).parameters.keys() - {"device", "token"})


@dataclass(frozen=True)
class Options:
    """`kv_connector_extra_config`."""

    ttl: float
    wait: float
    model: str | None
    connect: dict[str, Any]

    @classmethod
    def parse(cls, extra: Mapping[str, Any]) -> "Options":
        own = {"ttl": 120.0, "wait": 10.0, "model": None}
        known = [*own, *_CONNECT_OPTIONS]
        if unknown := [name for name in extra if name not in known]:
            raise ValueError(f"kv_connector_extra_config has {unknown}; it may have {known}")
        given: dict[str, Any] = {**own, **extra}
        for name in ("ttl", "wait"):
            if type(given[name]) not in (int, float) or not 0 < given[name] < math.inf:
                raise ValueError(
                    f"{name} must be a positive number of seconds, not {given[name]!r}"
                )
        if not isinstance(given["model"], str | None):
            raise ValueError(f"model must be a string, not {given['model']!r}")
        return cls(given.pop("ttl"), given.pop("wait"), given.pop("model"), connect=given)


@dataclass
class Ended:
    """Requests whose blocks are no longer in use. `failed` are among `loaded`."""

    sent: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)


@dataclass
class _Load:
    """A load in flight: it waits for its `lookup`, and then for a fetch on each route."""

    transfer: Transfer
    lookup: Future[Found]
    fetches: dict[tw.Op[tw.Receipt], Route] = field(default_factory=dict)
    """Those that have not ended."""
    receipts: list[tw.Receipt] = field(default_factory=list)
    error: tw.Error | None = None
    """The first one."""

    def fail(self, error: tw.Error) -> None:
        if self.error is None:
            self.error = error
            for op in self.fetches:
                op.cancel()


class Worker:
    """Rank `rank` of `size`, for a model of `heads` KV heads. No method but `close` blocks."""

    def __init__(
        self,
        layers: Sequence[Any],
        options: Options,
        *,
        blocks: int,
        heads: int,
        rank: int,
        size: int,
        produces: bool,
    ) -> None:
        self._heads = heads_of(rank, size, heads)
        shape, own_heads = tuple(layers[0].shape), len(self._heads)
        if len(shape) != 4 or shape[0] % blocks or shape[1] != own_heads:
            raise tw.Unsupported(
                f"a layer's cache has the shape {shape}, but the connector needs "
                f"[a multiple of {blocks} blocks, {own_heads} KV heads, tokens, content]"
            )
        # Some attention kernels split each of the scheduler's blocks into several pages.
        self._pages_per_block = shape[0] // blocks
        self._layers, self._page = len(layers), (heads, *shape[2:])
        self._routes = functools.partial(routes, heads=heads, rank=rank, size=size)
        self._options = options
        self.peer = tw.connect(device=str(layers[0].device), **options.connect)
        self._cache = self.peer.register(list(layers))
        if produces:
            publish_contact(self.peer)
        self._contacts = Contacts(self.peer)
        self._queue = self.peer.queue()
        self._sends: dict[tw.Op[tw.Receipt], Transfer] = {}
        self._looking_up: list[_Load] = []
        self._fetches: dict[tw.Op[tw.Receipt], _Load] = {}
        # Skips also start on the thread that ends a lookup. Each is kept with its sender.
        self._skip_lock, self._skip_queue = threading.Lock(), self.peer.queue()
        self._skips: dict[tw.Op[tw.Receipt], str] = {}
        self._ended = Ended()
        self._transports: list[str] = []

    def start_sends(self, plan: Plan) -> None:
        for send in plan.sends:
            try:
                op = self.peer.send(
                    self._batch(send, self._heads),
                    ttl=self._options.ttl,
                    listed=False,
                    queue=self._queue,
                )
                self._sends[op] = send
            except tw.Error as error:
                self._send_ended(send, error)

    def start_loads(self, plan: Plan) -> None:
        # First, so that a sender that a skip has found gone is not dialled again.
        self._collect_skips()
        for key, senders in plan.skips.items():
            self._skip_all(key, senders, self._contacts.find(senders))
        for request_id, reason in plan.refusals.items():
            self._fail(request_id, reason)
        self._looking_up += [_Load(load, self._contacts.find(load.senders)) for load in plan.loads]
        self._start_fetches()

    def poll(self, finished: Collection[str] = ()) -> Ended:
        """Cancels the loads of `finished` requests, and reports each transfer once it has ended."""
        if finished:
            for load in (*self._looking_up, *self._fetches.values()):
                if load.transfer.request_id in finished:
                    load.fail(tw.Cancelled("the request has ended"))
        self._start_fetches()
        for op in self._queue.poll() if self._sends or self._fetches else ():
            if op in self._sends:
                self._send_ended(self._sends.pop(op), _outcome(op))
            else:
                load = self._fetches.pop(op)
                self._fetch_ended(load, load.fetches.pop(op), _outcome(op))
                self._end_if_idle(load)
        ended, self._ended = self._ended, Ended()
        return ended

    def close(self) -> None:
        self.peer.close()
        self._contacts.close()

    def _batch(self, transfer: Transfer, heads: range) -> dict[str, tw.View]:
        n = self._pages_per_block
        pages = [block * n + page for block in transfer.ids for page in range(n)]
        view = tw.blocks(self._cache, pages)
        if heads != self._heads:
            view = tw.blocks(view, [head - self._heads.start for head in heads], axis=2)
        origin = 0, transfer.first * n, heads.start, 0, 0
        whole = self._layers, transfer.total * n, *self._page
        return {transfer.key: tw.shard(view, origin, whole)}

    def _send_ended(self, send: Transfer, outcome: tw.Receipt | tw.Error) -> None:
        self._ended.sent.add(send.request_id)
        if isinstance(outcome, tw.Error):
            logger.warning("no decoder took the blocks of %r: %r", send.request_id, outcome)

    def _start_fetches(self) -> None:
        """Moves on the loads whose lookup has ended, or which have been cancelled before that."""
        loads, self._looking_up = self._looking_up, []
        for load in loads:
            key, senders = load.transfer.key, load.transfer.senders
            if load.error is None:
                if not load.lookup.done():
                    self._looking_up.append(load)
                    continue
                load.error = load.lookup.result().error
            if load.error is None:
                for route in self._routes(key, senders):
                    self._follow(load, route)
            else:
                self._skip_all(key, senders, load.lookup)
            self._end_if_idle(load)

    def _follow(self, load: _Load, route: Route) -> None:
        contact = load.lookup.result().contacts[route.sender]
        if load.error is not None or not route.heads:
            self._skip(load.transfer.key, route, contact)
            return
        try:
            op = self.peer.fetch_async(
                self._batch(load.transfer, route.heads),
                wait=self._options.wait,
                readers=route.readers,
                source=contact,
                queue=self._queue,
            )
            self._fetches[op], load.fetches[op] = load, route
        except tw.Error as error:
            self._fetch_ended(load, route, error)

    def _fetch_ended(self, load: _Load, route: Route, outcome: tw.Receipt | tw.Error) -> None:
        if isinstance(outcome, tw.Error):
            load.fail(outcome)
            self._contacts.note_failure(route.sender, outcome)
            self._skip(load.transfer.key, route, load.lookup.result().contacts[route.sender])
        else:
            load.receipts.append(outcome)

    def _end_if_idle(self, load: _Load) -> None:
        """vLLM reuses the blocks of a load that is reported, so no fetch may still be running."""
        if load.fetches:
            return
        request_id = load.transfer.request_id
        if load.error is not None:
            aborted = isinstance(load.error, tw.Cancelled)
            self._fail(request_id, repr(load.error), logging.INFO if aborted else logging.ERROR)
            return
        self._ended.loaded.add(request_id)
        transports = sorted({name for receipt in load.receipts for name in receipt.transports})
        level = logging.DEBUG if transports == self._transports else logging.INFO
        self._transports = transports
        moved = sum(receipt.bytes for receipt in load.receipts)
        logger.log(level, "loaded %d bytes for %r over %s", moved, request_id, transports)

    def _fail(self, request_id: str, reason: str, level: int = logging.ERROR) -> None:
        self._ended.loaded.add(request_id)
        self._ended.failed.add(request_id)
        logger.log(level, "cannot load the blocks of %r: %s", request_id, reason)

    def _skip_all(self, key: str, senders: list[str], lookup: Future[Found]) -> None:
        """Skips on each of this rank's routes whose sender the lookup finds, once it has ended."""

        def skip(_: object) -> None:
            found = lookup.result()
            for route in self._routes(key, senders):
                if route.sender in found.contacts:
                    self._skip(key, route, found.contacts[route.sender])
            if found.error is not None and not isinstance(found.error, tw.NotFound):
                _warn_unskipped(found.error)

        lookup.add_done_callback(skip)

    def _skip(self, key: str, route: Route, contact: str) -> None:
        """Lets a sender free these blocks now. Failing that, their `ttl` does."""
        try:
            with self._skip_lock:
                op = self.peer.skip_async(
                    [key],
                    readers=route.readers,
                    wait=self._options.wait,
                    source=contact,
                    queue=self._skip_queue,
                )
                self._skips[op] = route.sender
        except tw.Error as error:
            _warn_unskipped(error)

    def _collect_skips(self) -> None:
        with self._skip_lock:
            for op in self._skip_queue.poll() if self._skips else ():
                sender, outcome = self._skips.pop(op), _outcome(op)
                if isinstance(outcome, tw.Error):
                    self._contacts.note_failure(sender, outcome)
                    _warn_unskipped(outcome)


def _outcome(op: tw.Op[tw.Receipt]) -> tw.Receipt | tw.Error:
    try:
        return op.result()
    except tw.Error as error:
        return error


def _warn_unskipped(error: tw.Error) -> None:
    logger.warning("prefill may keep an unread prompt until its ttl: %r", error)
