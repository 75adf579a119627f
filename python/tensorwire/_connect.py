"""Connects a peer to a node."""

from collections.abc import Iterable

from tensorwire import _args, _devices, _process
from tensorwire._abi import lib, tw_peer_options
from tensorwire._errors import check
from tensorwire._peer import Peer


def connect(
    address: str | None = None,
    *,
    device: object = None,
    transports: Iterable[str] | None = None,
    stall_timeout: float | None = None,
    token: str | None = None,
    listen: str | None = None,
    advertise: str | None = None,
    nics: Iterable[str] | None = None,
) -> Peer:
    """Connects to the node at `address`: HOST:PORT, or a comma-separated list.

    Each argument left at None falls back on its variable, such as TENSORWIRE_ADDRESS or
    TENSORWIRE_TRANSPORTS, and then on its default: 127.0.0.1:7470, "cpu", every transport that
    works here, 10 s, the per-user token file, a free port on the interface to the node, and every
    RDMA port. `nics` names ports like "mlx5_0" or "mlx5_1:2/gid=3".
    """
    target = _args.optional_text(address, "address")
    options = peer_options(
        device=device,
        transports=transports,
        stall_timeout=stall_timeout,
        token=token,
        listen=listen,
        advertise=advertise,
        nics=nics,
    )
    _process.prepare()
    peer = Peer.__new__(Peer)
    _process.interruptibly(lambda: check(lib.tw_peer_connect(target, options, peer._id)))
    return peer._connected()


def peer_options(
    *,
    device: object = None,
    transports: Iterable[str] | None = None,
    stall_timeout: float | None = None,
    token: str | None = None,
    listen: str | None = None,
    advertise: str | None = None,
    nics: Iterable[str] | None = None,
) -> tw_peer_options:
    """The options of `connect`."""
    return tw_peer_options(
        token=_args.optional_text(token, "token"),
        transports=_args.name_list(transports, "transports"),
        device=None if device is None else _devices.named(device),
        listen=_args.optional_text(listen, "listen"),
        advertise=_args.optional_text(advertise, "advertise"),
        stall_timeout_ns=_args.option_nanoseconds(stall_timeout, "stall_timeout"),
        nics=_args.name_list(nics, "nics"),
    )
