"""Joins the group that a launcher has started this process in."""

from typing import Any

from tensorwire import _args, _process
from tensorwire._abi import lib
from tensorwire._connect import peer_options
from tensorwire._errors import check
from tensorwire._peer import Group, Peer


def init(address: str | None = None, *, wait: float | None = 300.0, **options: Any) -> Group:
    """Connects, and joins the other ranks of this process's job, waiting up to `wait` for them.

    The rank and size come from `tensorwire run`, `torchrun`, an `mpirun`, Slurm, Flux, PALS or
    PMI. Without a launcher the group has one rank, and an unknown one is an error.
    `options` are those of `connect`.

    Without `address` or TENSORWIRE_ADDRESS, a job on several machines is `Unavailable`, and in a
    job on one machine a rank runs a node. When that rank closes or exits, it waits up to 10 s for
    the others.
    """
    params = _args.optional_text(address, "address"), _args.nanoseconds(wait, "wait")
    arguments = *params, peer_options(**options)
    _process.prepare()
    peer, group = Peer.__new__(Peer), Group.__new__(Group)
    op = group._joining(peer, owns_peer=True)
    start = lib.tw_group_from_env_async
    _process.interruptibly(lambda: check(start(*arguments, peer._id, group._id, op._id)))
    try:
        peer._connected()
        return op.result()
    except BaseException:
        # A traceback would keep the peer, and with it perhaps the job's node.
        group.close()
        raise
