"""Weight sync for PyTorch: whole state dicts, one version at a time.

A tensor's key is the prefix plus its name. A `DTensor` counts as this rank's shard, so the two
sides may be split in any two ways.
"""

import time
import weakref

import torch
import torch.distributed

import tensorwire as tw
from tensorwire import _args
from tensorwire._weights import publisher, reader
from tensorwire._weights.entries import Contents, State
from tensorwire._weights.relays import Relays
from tensorwire._weights.runs import Run

__all__ = ["fetch_state_dict", "publish_state_dict", "withdraw_state_dict"]


class _Roles:
    """What one peer does with weights."""

    def __init__(self) -> None:
        self.publishers: dict[str, publisher.Publisher] = {}
        self.readers: dict[str, reader.Reader] = {}
        self.relays = Relays()


_roles: weakref.WeakKeyDictionary[tw.Peer, _Roles] = weakref.WeakKeyDictionary()


def _roles_of(peer: tw.Peer) -> _Roles:
    return _roles.setdefault(peer, _Roles())


def publish_state_dict(
    peer: tw.Peer,
    state: State,
    *,
    version: int = 0,
    prefix: str = "",
    run: str | None = None,
    copy: bool = True,
    dtype: "torch.dtype | None" = None,
    keep: int = 2,
    replica: bool | None = None,
    grace: float | None = 1.0,
    meta: bytes = b"",
) -> tw.Receipt:
    """Offers a snapshot of a module or a state dict as one version. Every rank offers its own part.

    `dtype` casts the floating-point tensors in that copy. With `copy=False` the offer is by
    reference: call `withdraw_state_dict` before the tensors change.

    The version belongs to `run`: by default the `torch.distributed` job, or else this peer. A new
    run, or a version that is not above the last, ends all that was on offer under the prefix. The
    run that it supersedes gets `Withdrawn` if it publishes again.

    The peer keeps its newest `keep` versions, and withdraws older ones with `grace`. `replica` says
    whether other ranks offer equal parameters; by default replicated `DTensor`s are such. Of
    buffers, and of plain tensors beside `DTensor`s, all readers get those of one rank.
    """
    _args.nanoseconds(grace, "grace")
    if dtype is not None:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        if not copy:
            raise ValueError("dtype casts in the snapshot, so it needs copy=True")
    params = publisher.Params(
        run=Run.of(peer, run),
        version=_args.integer(version, "version"),
        copy=bool(copy),
        dtype=dtype,
        keep=_args.integer(keep, "keep", low=1),
        replica=replica,
        grace=grace,
        meta=_args.meta(meta),
    )
    entries = Contents(state, prefix).entries()
    ours = _roles_of(peer).publishers.setdefault(prefix, publisher.Publisher(prefix))
    return ours.publish(peer, entries, params)


def withdraw_state_dict(
    peer: tw.Peer, state: State, *, prefix: str = "", grace: float | None = 1.0
) -> None:
    """Ends this peer's offers of the tensors, published or relayed. They may then change.

    Readers in flight get `grace` to finish.
    """
    keys = Contents(state, prefix).own_names.keys()
    peer.withdraw(keys, grace=grace)
    roles = _roles_of(peer)
    roles.relays.withdraw(peer, keys)
    if prefix in roles.publishers:
        roles.publishers[prefix].withdraw(peer, keys)


def fetch_state_dict(
    peer: tw.Peer,
    state: State,
    *,
    version: int | None = None,
    newer_than: int | None = None,
    prefix: str = "",
    wait: float | None = 10.0,
    strict: bool = False,
    relay: bool = False,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> tw.Receipt:
    """Loads one version into a module, as `load_state_dict` would, or into a state dict's tensors.

    That is `version`, or else the latest run's newest that is complete for every key, and above
    `newer_than`; `receipt.version` tells which. After a new run or a step back, any version counts
    as newer. It waits up to `wait` for one, and starts again with another if the first is withdrawn
    meanwhile. Missing keys always fail, and with `strict` extra ones do too.

    If the ranks of one replica all call this with their process `group`, they all take the same
    version, or all raise. With `relay`, the tensors are offered to other readers afterwards.

    After `NotFound` the tensors are untouched. After another error they may be a mixture.
    """
    if version is not None and newer_than is not None:
        raise ValueError("pass version or newer_than, not both")
    _args.text(prefix, "prefix")
    roles = _roles_of(peer)
    # Ending a relay would end the peer's own offer of that version too.
    is_source = prefix in roles.publishers and roles.publishers[prefix].is_offering()
    params = reader.Params(
        version=version,
        newer_than=-1 if newer_than is None else _args.integer(newer_than, "newer_than", low=-1),
        deadline_ns=time.monotonic_ns() + _args.nanoseconds(wait, "wait"),
        relay=bool(relay) and not is_source,
        strict=bool(strict),
        group=group,
    )
    ours = roles.readers.setdefault(prefix, reader.Reader())
    return reader.Sync(peer, ours, roles.relays, params).run(state, prefix)
