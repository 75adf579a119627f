"""Forms a tensorwire group through the store of a process group."""

import contextlib
import json
import os
import secrets
import socket
from pathlib import Path
from typing import Any

import torch.distributed as dist

import tensorwire as tw

_PLACE = "tensorwire/place/{}"
_INVITATION = "tensorwire/invitation"


def join(
    store: Any, rank: int, size: int, wait: float, peer: tw.Peer | None, owned: contextlib.ExitStack
) -> tw.Group:
    """Joins through `peer`, or else through a new one. What it opens, it leaves to `owned`."""
    needs_node = peer is None and not os.environ.get("TENSORWIRE_ADDRESS", "").strip()
    if needs_node:
        store.set(_PLACE.format(rank), _loopback_id())
    if rank == 0:
        address = _host(store, size, owned) if needs_node else None
        store.set(_INVITATION, json.dumps([f"torch-{secrets.token_hex(8)}", address]))
    name, address = json.loads(store.get(_INVITATION))
    if peer is None:
        if address and address.startswith(":"):
            address = _with_port(_store_host(store) or "127.0.0.1", address[1:])
        peer = owned.enter_context(tw.connect(address))
    group = owned.enter_context(peer.group(name, rank=rank, size=size, wait=wait))
    # The store may outlive the group, and give a later one the same keys.
    store.delete_key(_PLACE.format(rank))
    if rank == 0:
        store.delete_key(_INVITATION)
    group.barrier()
    return group


def _loopback_id() -> str:
    """An id that is the same for processes that share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/net')}"


def _host(store: Any, size: int, owned: contextlib.ExitStack) -> str:
    """Starts a node, and gives its address. One without a host is on the store's machine."""
    if len({store.get(_PLACE.format(rank)) for rank in range(size)}) == 1:
        return owned.enter_context(tw.Node(store=0)).address
    store_host = _store_host(store)
    if store_host is None:
        return owned.enter_context(tw.Node("0.0.0.0:0", store=0)).address
    family, ours = _interface_toward(store_host)
    everywhere = "[::]:0" if family == socket.AF_INET6 else "0.0.0.0:0"
    port = owned.enter_context(tw.Node(everywhere, store=0)).address.rpartition(":")[2]
    return f":{port}" if ours == "::1" or ours.startswith("127.") else _with_port(ours, port)


def _store_host(store: Any) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return str(store.host) if isinstance(store, dist.TCPStore) else None


def _interface_toward(host: str) -> tuple[int, str]:
    """Connecting a datagram socket only asks the routing table."""
    routes = sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda entry: entry[0])
    family, kind, _, _, address = routes[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]


def _with_port(host: str, port: str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
