"""What the host and the device namespace share: a key prefix, and deletion."""

from collections.abc import Iterable
from typing import Any, ClassVar

import tensorwire as tw
from tensorwire.compat.yuanrong import _checks
from tensorwire.compat.yuanrong._future import Pending


class Namespace:
    """A caller's key cannot hold a slash, so no key of one namespace names a key of another."""

    prefix: ClassVar[str]

    def __init__(self, peer: tw.Peer) -> None:
        self.peer = peer

    def names(self, keys: Iterable[str]) -> list[str]:
        return [self.prefix + key for key in keys]

    def by_key(self, failures: dict[str, tw.Error]) -> dict[str, tw.Error]:
        return {name.removeprefix(self.prefix): error for name, error in failures.items()}

    def failures(self, ops: Iterable[tw.Op[Any]]) -> dict[str, tw.Error]:
        """Waits for the ops, and gives the error of each key that failed."""
        failures: dict[str, tw.Error] = {}
        for op in ops:
            try:
                failures |= op.result().failures
            except tw.Error as error:
                failures |= error.failures or dict.fromkeys(op.keys, error)
        return self.by_key(failures)

    def delete(self, keys: list[str]) -> Pending:
        ops = [self.peer.delete_async(self.names(dict.fromkeys(keys)))]
        return Pending(ops, lambda: _checks.batch_rule(keys, self.failures(ops)))
