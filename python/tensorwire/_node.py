"""A node embedded in this process."""

import ctypes
import os
from collections.abc import Iterable, Mapping

from tensorwire import _args, _process, _selectors
from tensorwire._abi import TW_NO_STORE, lib, tw_node_options
from tensorwire._errors import check
from tensorwire._handle import Handle
from tensorwire._results import format_id


class Node(Handle):
    """The metadata service at which peers meet, on a thread of this process.

    `advertise` is the address that clients dial, where that is not the bound one. `lease` is how
    long a silent peer's keys stay listed. `token` defaults to TENSORWIRE_TOKEN,
    TENSORWIRE_TOKEN_FILE, or else a per-user file. Dropping the node closes it.

    `store` is the size of its store, which takes memory only as it fills; 0 is none. With `spill`,
    a folder, up to `spill_size` of cold values move to disk. Sizes are bytes, or text like "1GiB".
    `nics` are the RDMA ports of its store, as in `connect`.

    With `join`, the address of any node of a cluster, it becomes a part of that, with the leader's
    lease. `labels` are for selectors to match, and `resources` for reservations to take; "cpu",
    "gpu" and "npu" are what the machine has, unless they are given.
    """

    __slots__ = ("address", "id")
    _free = lib.tw_node_free

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        advertise: str | None = None,
        token: str | None = None,
        lease: float | None = None,
        store: int | str = "1GiB",
        spill: str | os.PathLike[str] | None = None,
        spill_size: int | str | None = None,
        join: str | None = None,
        labels: Mapping[str, str] | None = None,
        resources: Mapping[str, float] | None = None,
        nics: Iterable[str] | None = None,
    ) -> None:
        options = tw_node_options(
            listen=_args.optional_text(listen, "listen"),
            advertise=_args.optional_text(advertise, "advertise"),
            token=_args.optional_text(token, "token"),
            nics=_args.name_list(nics, "nics"),
            lease_ns=_args.option_nanoseconds(lease, "lease"),
            store_bytes=_args.size(store, "store") or TW_NO_STORE,
            spill_dir=None if spill is None else _args.text(os.fspath(spill), "spill"),
            spill_bytes=0 if spill_size is None else _args.size(spill_size, "spill_size"),
            join=_args.optional_text(join, "join"),
            labels=_selectors.labels(labels),
            resources=_selectors.resources(resources),
        )
        _process.prepare()
        _process.interruptibly(lambda: check(lib.tw_node_start(options, self._id)))
        _process.close_at_exit(self, is_node=True)
        address, number = ctypes.c_char_p(), ctypes.c_uint64()
        check(lib.tw_node_address(self._id, address))
        check(lib.tw_node_id(self._id, number))
        self.address: str = (address.value or b"").decode()
        self.id: str = format_id(number.value)

    def close(self) -> None:
        """Stops the node. Closing again, or in a forked child, does nothing."""
        lib.tw_node_close(self._id)

    def __enter__(self) -> "Node":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorwire.Node {self.id} at {self.address}>"
