"""The scheduler's half: decides which blocks to send, load or skip. It does no I/O."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from tensorwire._vllm.ticket import Refused, Ticket

SPENT_KEYS_MAX = 65536


@dataclass(frozen=True)
class Transfer:
    """The blocks `ids` are those from `first` on of a prompt's `total`."""

    request_id: str
    key: str
    senders: list[str]
    ids: list[int]
    first: int
    total: int


@dataclass
class Plan:
    """What every worker is to start in one step."""

    sends: list[Transfer] = field(default_factory=list)
    loads: list[Transfer] = field(default_factory=list)
    skips: dict[str, list[str]] = field(default_factory=dict)
    """Keys that are not to be loaded, with their senders."""
    refusals: dict[str, str] = field(default_factory=dict)
    """Requests whose load is to fail at once, with the reason."""


@dataclass
class _Arrival:
    """A request that has come with a ticket, and has no blocks yet."""

    key: str | None = None
    senders: list[str] = field(default_factory=list)
    refusal: str | None = None
    local_tokens: int = 0


class Scheduler:
    """Takes vLLM's `Request`s. `cache` describes the cache, and `workers` are peer ids by rank."""

    def __init__(
        self, cache: dict[str, str], workers: list[str], *, produces: bool, consumes: bool
    ) -> None:
        self._cache, self._workers = cache, workers
        self._produces, self._consumes = produces, consumes
        self._block_size = int(cache["block_size"])
        self._plan = Plan()
        self._arrivals: dict[str, _Arrival] = {}
        # A key can be read once, but the n samples of a request all come with the same.
        self._spent: OrderedDict[str, None] = OrderedDict()
        self._loading: dict[str, str] = {}

    def add(self, request: Any) -> None:
        if not (self._consumes and _asks(request, "do_remote_prefill")):
            return
        arrival = self._arrivals[request.request_id] = _Arrival()
        try:
            ticket = Ticket.parse(request.kv_transfer_params)
            arrival.key, arrival.senders = ticket.key, ticket.senders
            ticket.check(request, self._cache)
        except Refused as refusal:
            arrival.refusal = str(refusal)

    def loadable_tokens(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens to load after the `local_tokens` of a prefix hit. None: ask again."""
        arrival = self._arrivals.get(request.request_id)
        if arrival is None:
            return 0
        if arrival.key in self._spent and arrival.refusal is None:
            # Once the sibling's load has landed, this one finds it in the prefix cache.
            return None if arrival.key in self._loading.values() else 0
        # A refused ticket claims its tokens too: only a failed load reaches the failure policy.
        arrival.local_tokens = local_tokens
        return max(0, _handed_tokens(request) - local_tokens)

    def allocated(self, request: Any, block_ids: list[int], tokens: int) -> None:
        """The request has its blocks, and `tokens` are to be loaded into them."""
        request_id = request.request_id
        arrival = self._forget(request_id)
        if arrival is None:
            return
        if tokens and arrival.key is not None and arrival.refusal is None:
            first = arrival.local_tokens // self._block_size
            ids = block_ids[first : self._blocks(arrival.local_tokens + tokens)]
            total = self._blocks(_handed_tokens(request))
            self._plan.loads.append(
                Transfer(request_id, arrival.key, arrival.senders, ids, first, total)
            )
            self._loading[request_id] = arrival.key
            self._spend(arrival.key)
            return
        if tokens and arrival.refusal is not None:
            self._plan.refusals[request_id] = arrival.refusal
        self._skip(arrival)

    def finished(self, request: Any, block_ids: list[int], *, well: bool) -> dict[str, Any] | None:
        """Gives the reply's `kv_transfer_params` if the blocks are to be kept for a decoder."""
        if arrival := self._forget(request.request_id):
            self._skip(arrival)
        tokens = _handed_tokens(request)
        wanted = self._produces and well and _asks(request, "do_remote_decode")
        if not (wanted and 0 < tokens <= request.num_computed_tokens):
            return None
        ticket, total = Ticket.issue(request, self._cache, self._workers), self._blocks(tokens)
        self._plan.sends.append(
            Transfer(request.request_id, ticket.key, ticket.senders, block_ids[:total], 0, total)
        )
        return ticket.params()

    def take_plan(self) -> Plan:
        plan, self._plan = self._plan, Plan()
        return plan

    def _forget(self, request_id: str) -> _Arrival | None:
        """So that a request that is preempted, or whose load failed, is computed here."""
        self._loading.pop(request_id, None)
        return self._arrivals.pop(request_id, None)

    def _skip(self, arrival: _Arrival) -> None:
        if arrival.key is not None and arrival.key not in self._spent:
            self._plan.skips[arrival.key] = arrival.senders
            self._spend(arrival.key)

    def _spend(self, key: str) -> None:
        self._spent[key] = None
        if len(self._spent) > SPENT_KEYS_MAX:
            self._spent.popitem(last=False)

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size)


def _asks(request: Any, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


def _handed_tokens(request: Any) -> int:
    """All but the last, which the decoder must compute itself to sample from."""
    return int(request.num_prompt_tokens) - 1
