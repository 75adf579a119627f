"""One process of a crew: the orders that it takes, and its clock."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from statistics import median
from time import perf_counter_ns
from typing import Any

from bench.sweep.shapes import Shape


@dataclass(frozen=True)
class Order:
    """One turn."""

    serial: int
    shape: Shape
    variant: str
    warmups: int
    repeats: int

    @property
    def calls(self) -> range:
        return range(self.warmups + self.repeats)

    def keys(self, count: int, stem: str = "k") -> list[list[str]]:
        """For each call, `count` keys that no other call has."""
        return [[f"{stem}{self.serial}-{call}-{i}" for i in range(count)] for call in self.calls]

    def time(
        self,
        call: Callable[[int], object],
        before: Callable[[int], object] = lambda _index: None,
        after: Callable[[int], object] = lambda _index: None,
    ) -> float:
        """The median time of the calls past the warm-ups. Only `call` is on the clock."""
        times_ns = []
        for index in self.calls:
            before(index)
            start_ns = perf_counter_ns()
            call(index)
            times_ns.append(perf_counter_ns() - start_ns)
            after(index)
        return median(times_ns[self.warmups :])


class Side:
    """A subclass takes its role and the crew's settings, and adds its table's steps."""

    order: Order

    def card(self) -> object:
        """What the other sides need to know of this one."""
        return None

    def meet(self, cards: dict[str, Any]) -> None:
        """Takes every role's card."""

    def begin(self, order: Order) -> None:
        self.order = order

    def close(self) -> None:
        pass


def serve(make: Callable[..., Side]) -> None:
    """Calls what the driver names, until it hangs up."""
    role, descriptor = sys.argv[1:]
    with Connection(int(descriptor)) as driver:
        side = make(role, **driver.recv())
        while True:
            try:
                method, arguments = driver.recv()
            except EOFError:
                return
            driver.send(getattr(side, method)(*arguments))
