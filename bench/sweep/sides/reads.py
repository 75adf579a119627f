"""The steps of a turn at the reads table, which are the same for every library.

The reader holds the clock. In a hand-off it sends first, and the owner sends the bytes back.
"""

from collections.abc import Callable

from bench.sweep.sides.pools import Pools
from bench.sweep.sides.side import Side

Call = Callable[[int], object]


class Reads(Side):
    def __init__(self, role: str, pool_bytes: int) -> None:
        self.is_reader, self.pools = role == "reader", Pools(pool_bytes)

    def offer(self) -> None:
        """In the owner, before the reads."""

    def attend(self) -> None:
        """In the owner, during the reads."""

    def dismiss(self) -> None:
        """In the reader, after the reads."""

    def reading(self) -> Call:
        """One whole read, from building its description to releasing it."""
        raise NotImplementedError

    def handing(self) -> Call:
        """This side's part in one hand-off there and back."""
        raise NotImplementedError

    @property
    def is_handoff(self) -> bool:
        return self.order.shape.kind == "handoff"

    def prepare(self) -> None:
        self.pools.lay_out(self.order)
        if self.is_handoff:
            self.call = self.handing()
        elif self.is_reader:
            self.call = self.reading()
        else:
            self.offer()

    def run(self) -> dict[str, float]:
        pools = self.pools

        def renew(index: int) -> None:
            pools.stamp(index)
            pools.overwrite(index)

        if self.is_reader and self.is_handoff:
            return {"": self.order.time(self.call, renew, pools.check)}
        if self.is_reader:
            time_ns = self.order.time(self.call, pools.overwrite, pools.check)
            self.dismiss()
            return {"": time_ns}
        if self.is_handoff:
            for index in self.order.calls:
                self.call(index)
            # Keeps the two sides' sources equal.
            pools.stamp(self.order.calls[-1])
        else:
            self.attend()
        return {}

    def finish(self) -> None:
        """When both sides have run."""
