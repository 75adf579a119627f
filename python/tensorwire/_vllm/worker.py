"""A worker's half: moves one rank's heads between its paged cache and the other engine's.

A request's key has the shape [layers, pages, KV heads, tokens, content] whatever the number of
ranks, and each rank sends or fetches its shard of that.
"""

import inspect
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorwire as tw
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


class Worker:
    """Rank `rank` of `size`, for a model of `heads` KV heads. Nothing but `close` blocks."""

    def __init__(
        self,
        layers: Sequence[Any],
        options: Options,
        *,
        blocks: int,
        heads: int,
        rank: int,
        size: int,
    ) -> None:
        shape, own_heads = tuple(layers[0].shape), max(1, heads // size)
        if len(shape) != 4 or shape[0] % blocks or shape[1] != own_heads:
            raise tw.Unsupported(
                f"a layer's cache has the shape {shape}, but the connector needs "
                f"[a multiple of {blocks} blocks, {own_heads} KV heads, tokens, content]"
            )
        # Some attention kernels split each of the scheduler's blocks into several pages.
        self._pages_per_block = shape[0] // blocks
        self._layers, self._page = len(layers), (heads, *shape[2:])
        self._first_head = rank * heads // size
        self._size, self._replica, self._options = size, size > heads, options
        self.peer = tw.connect(device=str(layers[0].device), **options.connect)
        self._cache = self.peer.register(list(layers))
        self._queue = self.peer.queue()
        self._sends: dict[tw.Op[tw.Receipt], Transfer] = {}
        self._loads: dict[tw.Op[tw.Receipt], Transfer] = {}
        self._ended = Ended()
        self._transports: list[str] = []

    def start_sends(self, plan: Plan) -> None:
        for send in plan.sends:
            try:
                op = self.peer.send(
                    self._batch(send),
                    ttl=self._options.ttl,
                    replica=self._replica,
                    queue=self._queue,
                )
                self._sends[op] = send
            except tw.Error as error:
                self._send_ended(send, error)

    def start_loads(self, plan: Plan) -> None:
        self._skip(plan.skips)
        for request_id, reason in plan.refusals.items():
            self._fail(request_id, reason)
        for load in plan.loads:
            try:
                op = self.peer.fetch_async(
                    self._batch(load),
                    wait=self._options.wait,
                    readers=self._size,
                    queue=self._queue,
                )
                self._loads[op] = load
            except tw.Error as error:
                self._load_ended(load, error)

    def poll(self, finished: Collection[str] = ()) -> Ended:
        """Cancels the loads of `finished` requests, and reports each transfer once it has ended."""
        if finished and self._loads:
            for op, load in self._loads.items():
                if load.request_id in finished:
                    op.cancel()
        for op in self._queue.poll() if self._sends or self._loads else ():
            outcome: tw.Receipt | tw.Error
            try:
                outcome = op.result()
            except tw.Error as error:
                outcome = error
            if op in self._sends:
                self._send_ended(self._sends.pop(op), outcome)
            else:
                self._load_ended(self._loads.pop(op), outcome)
        ended, self._ended = self._ended, Ended()
        return ended

    def close(self) -> None:
        self.peer.close()

    def _batch(self, transfer: Transfer) -> dict[str, tw.View]:
        n = self._pages_per_block
        pages = [block * n + page for block in transfer.ids for page in range(n)]
        origin = 0, transfer.first * n, self._first_head, 0, 0
        whole = self._layers, transfer.total * n, *self._page
        return {transfer.key: tw.shard(tw.blocks(self._cache, pages), origin, whole)}

    def _send_ended(self, send: Transfer, outcome: tw.Receipt | tw.Error) -> None:
        self._ended.sent.add(send.request_id)
        if isinstance(outcome, tw.Error):
            logger.warning("no decoder took the blocks of %r: %r", send.request_id, outcome)

    def _load_ended(self, load: Transfer, outcome: tw.Receipt | tw.Error) -> None:
        if isinstance(outcome, tw.Error):
            self._skip([load.key])
            aborted = isinstance(outcome, tw.Cancelled)
            self._fail(load.request_id, repr(outcome), logging.INFO if aborted else logging.ERROR)
            return
        self._ended.loaded.add(load.request_id)
        level = logging.DEBUG if outcome.transports == self._transports else logging.INFO
        self._transports = outcome.transports
        logger.log(
            level,
            "loaded %d bytes for %r over %s",
            outcome.bytes,
            load.request_id,
            self._transports,
        )

    def _fail(self, request_id: str, reason: str, level: int = logging.ERROR) -> None:
        self._ended.loaded.add(request_id)
        self._ended.failed.add(request_id)
        logger.log(level, "cannot load the blocks of %r: %s", request_id, reason)

    def _skip(self, keys: list[str]) -> None:
        """Lets prefill free these blocks now. Failing that, their `ttl` does."""
        try:
            if keys:
                self.peer.skip_async(keys, readers=self._size, wait=self._options.wait)
        except tw.Error as error:
            logger.warning("prefill keeps %d unread prompts until their ttl: %r", len(keys), error)
