"""`KVClient`, which writes and reads host values in place in the node's store."""

from dataclasses import dataclass

import tensorwire as tw
from tensorwire.compat.yuanrong import _checks, _params
from tensorwire.compat.yuanrong._client import Client
from tensorwire.compat.yuanrong._host import Commit
from tensorwire.compat.yuanrong._params import ExistenceOpt, SetParam
from tensorwire.compat.yuanrong.object_client import WriteMode

__all__ = ["ExistenceOpt", "KVClient", "SetParam", "WriteMode"]

_SIZE_END = 2**60


class Buffer:
    """Room for one value, from `KVClient.mcreate`. Dropping it unpublished frees the room."""

    def __init__(self, key: str, memory: memoryview, commit: Commit) -> None:
        self._key, self._size = key, len(memory)
        self._slot: tuple[memoryview, Commit] | None = memory, commit

    def MutableData(self) -> memoryview:  # noqa: N802
        """Its bytes. What is written to them after `mset_buffer` is not stored."""
        # A view of its own, so that the caller may release it.
        return self._unpublished()[0][:]

    def GetSize(self) -> int:  # noqa: N802
        """Its size in bytes."""
        return self._size

    def _unpublished(self) -> tuple[memoryview, Commit]:
        if self._slot is None:
            raise RuntimeError(f"the buffer of key {self._key!r} has been published")
        return self._slot


@dataclass(frozen=True)
class Status:
    """The result of `KVClient.health_check`."""

    error: str | None = None

    def is_ok(self) -> bool:
        return self.error is None

    def to_string(self) -> str:
        return self.error or "OK"


class KVClient(Client):
    """Shares the host namespace with the other clients. `init` connects.

    Without `host` and `port`, the node is that of TENSORWIRE_ADDRESS.
    """

    def __init__(
        self,
        host: str = "",
        port: int = 0,
        connect_timeout_ms: int = 9000,
        token: str = "",
        client_public_key: str = "",
        client_private_key: str = "",
        server_public_key: str = "",
        access_key: str = "",
        secret_key: str = "",
        tenant_id: str = "",
        enable_cross_node_connection: bool = False,
        req_timeout_ms: int = 0,
        fast_transport_mem_size: int = 268435456,
        service_discovery: object = None,
        *,
        enable_exclusive_connection: bool = False,
    ) -> None:
        _checks.exactly(int, fast_transport_mem_size=fast_transport_mem_size)
        _checks.exactly(
            bool,
            enable_cross_node_connection=enable_cross_node_connection,
            enable_exclusive_connection=enable_exclusive_connection,
        )
        super().__init__(
            host,
            port,
            connect_timeout_ms,
            req_timeout_ms,
            token,
            client_public_key=client_public_key,
            client_private_key=client_private_key,
            server_public_key=server_public_key,
            access_key=access_key,
            secret_key=secret_key,
            tenant_id=tenant_id,
        )
        if service_discovery is not None:
            self._unsupported.append("service_discovery")

    def mcreate(
        self,
        keys: list[str],
        sizes: list[int],
        write_mode: WriteMode = WriteMode.NONE_L2_CACHE,
        ttl_second: int = 0,
    ) -> list[Buffer]:
        """Reserves a buffer for each key. Nobody sees it before `mset_buffer`."""
        keys = _checks.key_list(keys)
        _checks.list_of(int, "sizes", sizes)
        _checks.exactly(WriteMode, write_mode=write_mode)
        _checks.times(ttl_second=ttl_second)
        host = self._for_keys(keys).host
        _checks.one_each(keys, "sizes", sizes)
        _checks.distinct(keys)
        for key, size in zip(keys, sizes, strict=True):
            if not 0 < size < _SIZE_END:
                raise RuntimeError(f"key {key!r} cannot have a buffer of {size} bytes")
        with _checks.runtime_errors():
            memories, commit = host.create(keys, sizes, _params.lifetime(write_mode, ttl_second))
        return [Buffer(key, memory, commit) for key, memory in zip(keys, memories, strict=True)]

    def mset_buffer(self, buffers: list[Buffer]) -> None:
        """Publishes filled buffers, replacing any values of their keys."""
        _checks.list_of(Buffer, "buffers", buffers)
        _checks.not_empty(buffers=buffers)
        keys = [buffer._key for buffer in buffers]
        self._for_keys(keys)
        _checks.distinct(keys)
        groups: dict[Commit, list[Buffer]] = {}
        for buffer in buffers:
            groups.setdefault(buffer._unpublished()[1], []).append(buffer)
        for commit, group in groups.items():
            with _checks.runtime_errors():
                commit([buffer._key for buffer in group])
            # The store can neither evict nor reuse a slot that is still referred to.
            for buffer in group:
                buffer._slot = None

    def get_buffers(self, keys: list[str], timeout_ms: int = 0) -> list[memoryview | None]:
        """Read-only bytes for each key, or None for one that is missing after `timeout_ms`.

        They stay valid and unchanged while anything refers to them. If all keys are missing it
        raises `RuntimeError`.
        """
        keys, wait = _checks.key_list(keys), _checks.seconds("timeout_ms", timeout_ms)
        with _checks.runtime_errors():
            return self._for_keys(keys).host.pin(keys, wait)

    def health_check(self) -> Status:
        """Whether the node answers."""
        try:
            self._connected().peer.nodes()
        except tw.Error as error:
            return Status(str(error))
        return Status()
