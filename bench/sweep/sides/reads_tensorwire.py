"""tensorwire at the reads table. The variant is the form. Every call is of new keys."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorwire as tw
from bench.sweep.sides.reads import Call, Reads
from bench.sweep.sides.side import Order, serve


class Tensorwire(Reads):
    def __init__(self, role: str, pool_bytes: int, path: str, forms: Sequence[str]) -> None:
        super().__init__(role, pool_bytes)
        self.peer, self.path, self.forms = tw.connect(), path, forms

    def card(self) -> str | None:
        return self.peer.contact if "direct" in self.forms else None

    def meet(self, cards: dict[str, Any]) -> None:
        self.other = cards["owner" if self.is_reader else "reader"]

    def begin(self, order: Order) -> None:
        super().begin(order)
        self.keys = order.keys(order.shape.count if order.shape.kind == "keys" else 1)
        self.received_before = self.received_bytes()

    def received_bytes(self) -> int:
        return self.peer.stats().transports[self.path].received_bytes

    def in_form(self, verb: Callable[..., Any], **direct: object) -> Callable[..., Any]:
        return partial(verb, **direct) if self.order.variant == "direct" else verb

    def offer(self) -> None:
        pools, publish = self.pools, self.in_form(self.peer.publish, listed=False)
        if self.order.shape.kind == "blocks":
            values = [tw.blocks(self.peer.register(pools.sources), pools.source_ids)]
        else:
            values = [pools.sources[row] for row in pools.source_ids]
        for keys in self.keys:
            publish(dict(zip(keys, values, strict=True)))

    def reading(self) -> Call:
        pools, keys, kind = self.pools, self.keys, self.order.shape.kind
        fetch, ids = self.in_form(self.peer.fetch, source=self.other), pools.target_ids
        if kind == "blocks":
            cache = self.peer.register(pools.targets)
            return lambda index: fetch({keys[index][0]: tw.blocks(cache, ids)})
        arrays = [pools.targets[row] for row in ids]
        if kind == "keys":
            return lambda index: fetch(dict(zip(keys[index], arrays, strict=True)))
        return lambda index: fetch({keys[index][0]: arrays[0]})

    def handing(self) -> Call:
        send = self.in_form(self.peer.send, listed=False)
        fetch = self.in_form(self.peer.fetch, source=self.other)
        there, back = self.keys, self.order.keys(1, "back")
        source, target = self.pools.sources[0], self.pools.targets[0]

        def start(index: int) -> None:
            op = send({there[index][0]: source})
            fetch({back[index][0]: target})
            op.result()

        def echo(index: int) -> None:
            fetch({there[index][0]: target})
            send({back[index][0]: target}).result()

        return start if self.is_reader else echo

    def finish(self) -> None:
        if self.is_reader or self.is_handoff:
            counted = self.received_bytes() - self.received_before
            if counted != (wanted := self.order.shape.len_bytes * len(self.order.calls)):
                raise RuntimeError(f"the stats count {counted} bytes on {self.path}, not {wanted}")
        else:
            self.peer.withdraw([key for keys in self.keys for key in keys])

    def close(self) -> None:
        self.peer.close()


if __name__ == "__main__":
    serve(Tensorwire)
