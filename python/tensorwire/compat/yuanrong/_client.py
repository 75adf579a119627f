"""What the three clients share: the connection, and the calls on values that are lists of blobs.

A call checks its argument types first, then empty lists, then everything else.
"""

import threading
from typing import NamedTuple

import tensorwire as tw
from tensorwire.compat.yuanrong import _checks, _params, _reads, _value
from tensorwire.compat.yuanrong._device import Device
from tensorwire.compat.yuanrong._future import Future, Pending, deferred
from tensorwire.compat.yuanrong._host import Host
from tensorwire.compat.yuanrong._params import SetParam
from tensorwire.compat.yuanrong._value import Value

_ROOM_WAIT_DEFAULT = 10.0


class Connection(NamedTuple):
    peer: tw.Peer
    host: Host
    device: Device


class Client:
    def __init__(
        self,
        host: str,
        port: int,
        connect_timeout_ms: int,
        req_timeout_ms: int,
        token: str,
        **credentials: str,
    ) -> None:
        _checks.exactly(str, host=host, token=token, **credentials)
        _checks.exactly(int, port=port, req_timeout_ms=req_timeout_ms)
        self._timeout = _checks.seconds("connect_timeout_ms", connect_timeout_ms)
        if req_timeout_ms > 0:
            self._timeout = _checks.seconds("req_timeout_ms", req_timeout_ms)
        if ":" in host and not host.startswith("["):
            host = f"[{host}]"
        self._address = f"{host}:{port}" if host or port else None
        self._token = token or None
        self._unsupported = [name for name, value in credentials.items() if value]
        self._connecting = threading.Lock()
        self._connection: Connection | None = None

    def init(self) -> None:
        """Connects to the node. Calling it again does nothing."""
        if self._unsupported:
            raise RuntimeError(
                f"{', '.join(self._unsupported)} cannot be used: peers find their node by its "
                "address and prove only a token, from `token` or TENSORWIRE_TOKEN"
            )
        with self._connecting:
            if self._connection is not None:
                return
            timeout = self._timeout or None
            try:
                peer = tw.connect(self._address, token=self._token, stall_timeout=timeout)
            except (tw.Error, ValueError) as cause:
                raise RuntimeError(f"cannot connect: {cause}") from cause
            host = Host(peer, room_wait=timeout or _ROOM_WAIT_DEFAULT)
            self._connection = Connection(peer, host, Device(peer))

    def close(self) -> None:
        """Ends running operations and withdraws this client's device copies, as exiting does."""
        with self._connecting:
            connection, self._connection = self._connection, None
        if connection is not None:
            connection.peer.close()

    def delete(self, keys: list[str] | None = None) -> list[str]:
        """Removes host keys, and gives those that failed. An absent key is no failure."""
        keys = _checks.key_list(keys)
        with _checks.runtime_errors():
            return self._for_keys(keys).host.delete(keys).result()

    def exist(self, keys: list[str]) -> list[bool]:
        """For each key, whether it is in the host namespace."""
        keys = _checks.key_list(keys)
        with _checks.runtime_errors():
            return self._for_keys(keys, _checks.EXIST_KEYS_MAX).host.exist(keys)

    def _connected(self) -> Connection:
        connection = self._connection
        if connection is None:
            raise RuntimeError("the client is not connected; call init() first")
        return connection

    def _for_keys(self, keys: list[str], limit: int = _checks.BATCH_KEYS_MAX) -> Connection:
        _checks.valid_keys(keys, limit=limit)
        return self._connected()


class BlobClient(Client):
    """`DsTensorClient` and `HeteroClient` differ only in how they name memory."""

    _relays = False

    def relay_reads(self, enabled: bool = True) -> None:
        """Has each later `dev_mget` of a whole value lend its destination, as `dev_mset` does.

        Other readers may then be served from it, so call `dev_local_delete` before changing it.
        """
        _checks.exactly(bool, enabled=enabled)
        self._relays = enabled

    def dev_delete(self, keys: list[str] | None = None) -> list[str]:
        """Removes device keys from every holder, and gives those that failed."""
        keys = _checks.key_list(keys)
        with _checks.runtime_errors():
            return self._for_keys(keys).device.delete(keys).result()

    def async_dev_delete(self, keys: list[str] | None = None) -> Future:
        """Starts `dev_delete`."""
        checked = _checks.key_list(keys)
        _checks.not_empty(keys=checked)
        return deferred(lambda: self._for_keys(checked).device.delete(checked))

    def dev_local_delete(self, keys: list[str]) -> list[str]:
        """Withdraws this client's copies. One that is being read fails, and goes afterwards."""
        keys = _checks.key_list(keys)
        with _checks.runtime_errors():
            return self._for_keys(keys).device.withdraw(keys)

    def _mset(self, keys: list[str], values: list[Value], set_param: SetParam) -> None:
        _params.check_types(set_param)
        with _checks.runtime_errors():
            self._start_mset(_batch_keys(keys, values), values, set_param).result()

    def _async_mset(self, keys: list[str], values: list[Value], set_param: SetParam) -> Future:
        _params.check_types(set_param)
        keys = _batch_keys(keys, values)
        return deferred(lambda: self._start_mset(keys, values, set_param))

    def _start_mset(self, keys: list[str], values: list[Value], set_param: SetParam) -> Pending:
        lifetime = _params.lifetime(set_param.write_mode, set_param.ttl_second)
        return self._for_write(keys, values).host.put(keys, values, lifetime)

    def _mget(self, keys: list[str], values: list[Value], sub_timeout_ms: int) -> list[str]:
        wait = _checks.seconds("sub_timeout_ms", sub_timeout_ms)
        with _checks.runtime_errors():
            return self._start_mget(_batch_keys(keys, values), values, wait).result()

    def _async_mget(self, keys: list[str], values: list[Value], sub_timeout_ms: int) -> Future:
        wait = _checks.seconds("sub_timeout_ms", sub_timeout_ms)
        keys = _batch_keys(keys, values)
        return deferred(lambda: self._start_mget(keys, values, wait))

    def _start_mget(self, keys: list[str], values: list[Value], wait: float) -> Pending:
        connection = self._for_batch(keys, values)
        connection.device.vacate(values)
        return connection.host.fetch(keys, values, wait)

    def _dev_mset(self, keys: list[str], values: list[Value]) -> list[str]:
        keys = _batch_keys(keys, values)
        with _checks.runtime_errors():
            return self._for_write(keys, values).device.publish(keys, values)

    def _dev_mget(self, keys: list[str], values: list[Value], sub_timeout_ms: int) -> list[str]:
        wait = _checks.seconds("sub_timeout_ms", sub_timeout_ms)
        keys = _batch_keys(keys, values)
        with _checks.runtime_errors():
            device = self._for_batch(keys, values).device
            return _reads.get(device, keys, values, wait, relay=self._relays)

    def _dev_send(self, keys: list[str], values: list[Value]) -> list[Future]:
        keys = _batch_keys(keys, values)
        with _checks.runtime_errors():
            return self._for_write(keys, values).device.send(keys, values)

    def _dev_recv(self, keys: list[str], values: list[Value]) -> list[Future]:
        keys = _batch_keys(keys, values)
        with _checks.runtime_errors():
            return _reads.receive(self._for_batch(keys, values).device, keys, values)

    def _for_batch(self, keys: list[str], values: list[Value]) -> Connection:
        _checks.one_each(keys, "tensors or blob lists", values)
        for key, value in zip(keys, values, strict=True):
            _value.check(key, value)
        return self._for_keys(keys)

    def _for_write(self, keys: list[str], values: list[Value]) -> Connection:
        _checks.distinct(keys)
        return self._for_batch(keys, values)


def _batch_keys(keys: list[str], values: list[Value]) -> list[str]:
    keys = _checks.key_list(keys)
    _checks.not_empty(keys=keys, **{"the list of tensors or blob lists": values})
    return keys
