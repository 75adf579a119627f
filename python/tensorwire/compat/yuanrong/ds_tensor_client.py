"""`DsTensorClient`, which names memory by tensors."""

import itertools
from dataclasses import dataclass
from typing import Any

from tensorwire.compat.yuanrong import _checks, _pages, _params, _tensors
from tensorwire.compat.yuanrong._client import BlobClient
from tensorwire.compat.yuanrong._future import Future
from tensorwire.compat.yuanrong._params import SetParam
from tensorwire.compat.yuanrong._value import Value
from tensorwire.compat.yuanrong.hetero_client import Blob, DeviceBlobList
from tensorwire.compat.yuanrong.object_client import WriteMode

__all__ = ["CopyRange", "DsTensorClient"]


@dataclass
class CopyRange:
    """`length` bytes, from `src_offset` of a key's value to `dst_offset` of a tensor."""

    src_offset: int
    dst_offset: int
    length: int


class DsTensorClient(BlobClient):
    """Moves the bytes of contiguous tensors by key. `init` connects to the node at `host:port`.

    Host keys are copies in the node's store; device keys are memory that its holders lend. A get
    or delete returns the failed keys if some fail, and raises `RuntimeError` if all do.
    `sub_timeout_ms` is how long a get waits for an absent key.
    """

    def __init__(
        self,
        host: str,
        port: int,
        device_id: int,
        connect_timeout_ms: int = 9000,
        client_public_key: str = "",
        client_private_key: str = "",
        server_public_key: str = "",
        req_timeout_ms: int = 0,
        enable_remote_h2d: bool = False,
    ) -> None:
        _checks.exactly(int, device_id=device_id)
        _checks.exactly(bool, enable_remote_h2d=enable_remote_h2d)
        super().__init__(
            host,
            port,
            connect_timeout_ms,
            req_timeout_ms,
            token="",
            client_public_key=client_public_key,
            client_private_key=client_private_key,
            server_public_key=server_public_key,
        )
        self._device_id = device_id

    def mset_d2h(
        self, keys: list[str], tensors: list[Any], set_param: SetParam = _params.DEFAULT
    ) -> None:
        """Copies into the host namespace. A key that exists keeps its old value."""
        self._mset(keys, _tensors.values(tensors, writable=False), set_param)

    def mget_h2d(self, keys: list[str], tensors: list[Any], sub_timeout_ms: int = 0) -> list[str]:
        """Fills tensors of the stored sizes from the host namespace, and gives the failed keys."""
        return self._mget(keys, _tensors.values(tensors, writable=True), sub_timeout_ms)

    def async_mset_d2h(
        self, keys: list[str], tensors: list[Any], set_param: SetParam = _params.DEFAULT
    ) -> Future:
        """Starts `mset_d2h`. The tensors may change once the future is done."""
        return self._async_mset(keys, _tensors.values(tensors, writable=False), set_param)

    def async_mget_h2d(
        self, keys: list[str], tensors: list[Any], sub_timeout_ms: int = 0
    ) -> Future:
        """Starts `mget_h2d`."""
        return self._async_mget(keys, _tensors.values(tensors, writable=True), sub_timeout_ms)

    def dev_mset(self, keys: list[str], tensors: list[Any]) -> list[str]:
        """Lends the tensors, which must not change until their keys are deleted.

        It gives the failed keys: those that another client, or other memory, holds already.
        """
        return self._dev_mset(keys, _tensors.values(tensors, writable=False))

    def dev_mget(self, keys: list[str], tensors: list[Any], sub_timeout_ms: int = 0) -> list[str]:
        """Reads from a holder, and gives the failed keys. A smaller tensor gets a prefix.

        The tensors are the caller's to change afterwards, unless it has called `relay_reads`.
        """
        return self._dev_mget(keys, _tensors.values(tensors, writable=True), sub_timeout_ms)

    def dev_mget_into_tensor(
        self,
        keys: list[str],
        tensor: Any,
        copy_ranges: list[CopyRange],
        sub_timeout_ms: int = 60000,
    ) -> list[str]:
        """`dev_mget` of `copy_ranges[i]` of each `keys[i]` into one tensor."""
        _checks.list_of(str, "keys", keys)
        _checks.times(sub_timeout_ms=sub_timeout_ms)
        target = _tensors.memory("tensor", tensor, writable=True)
        _check_ranges(copy_ranges, target.nbytes)
        _checks.one_each(keys, "copy ranges", copy_ranges)
        values = [
            Value(
                [target.address + part.dst_offset],
                [part.length],
                target.owner,
                part.src_offset,
                target.device,
                target.tracked,
            )
            for part in copy_ranges
        ]
        return self._dev_mget(keys, values, sub_timeout_ms)

    def dev_send(self, keys: list[str], tensors: list[Any]) -> list[Future]:
        """Offers each key to one receiver. Its future completes when it has been taken."""
        return self._dev_send(keys, _tensors.values(tensors, writable=False))

    def dev_recv(self, keys: list[str], tensors: list[Any]) -> list[Future]:
        """Takes each key from its sender, for whom it waits 20 s."""
        return self._dev_recv(keys, _tensors.values(tensors, writable=True))

    def put_page_attn_layerwise_d2d(
        self, keys: list[str], layer_tensors: list[Any], block_ids: list[int]
    ) -> list[Future]:
        """`dev_send` of the named blocks, with one key for each layer."""
        _checks.list_of(str, "keys", keys)
        return self._dev_send(keys, _pages.layerwise(layer_tensors, block_ids, writable=False))

    def get_page_attn_layerwise_d2d(
        self, keys: list[str], layer_tensors: list[Any], block_ids: list[int]
    ) -> list[Future]:
        """`dev_recv` into the named blocks, with one key for each layer."""
        _checks.list_of(str, "keys", keys)
        return self._dev_recv(keys, _pages.layerwise(layer_tensors, block_ids, writable=True))

    def mset_page_attn_blockwise_d2h(
        self, keys: list[str], layer_tensors: list[Any], block_ids: list[int]
    ) -> Future:
        """`async_mset_d2h` of evictable values, with one key for each block id."""
        _checks.list_of(str, "keys", keys)
        set_param = SetParam()
        set_param.write_mode = WriteMode.NONE_L2_CACHE_EVICT
        values = _pages.blockwise(layer_tensors, block_ids, writable=False)
        return self._async_mset(keys, values, set_param)

    def mget_page_attn_blockwise_h2d(
        self,
        keys: list[str],
        layer_tensors: list[Any],
        block_ids: list[int],
        sub_timeout_ms: int = 0,
    ) -> Future:
        """`async_mget_h2d` with one key for each block id."""
        _checks.list_of(str, "keys", keys)
        _checks.times(sub_timeout_ms=sub_timeout_ms)
        values = _pages.blockwise(layer_tensors, block_ids, writable=True)
        return self._async_mget(keys, values, sub_timeout_ms)

    def page_attn_layerwise_dbls(
        self, layer_tensors: list[Any], block_ids: list[int]
    ) -> list[DeviceBlobList]:
        """For each layer, the blobs of its named blocks."""
        values = _pages.layerwise(layer_tensors, block_ids, writable=False)
        return _blob_lists(values, self._device_id)

    @staticmethod
    def page_attn_blockwise_dbls(
        layer_tensors: list[Any], block_ids: list[int], device_id: int
    ) -> list[DeviceBlobList]:
        """For each block id, the blobs of that block in every layer."""
        _checks.exactly(int, device_id=device_id)
        return _blob_lists(_pages.blockwise(layer_tensors, block_ids, writable=False), device_id)


def _blob_lists(values: list[Value], device_id: int) -> list[DeviceBlobList]:
    return [DeviceBlobList(device_id, list(map(Blob, v.addresses, v.sizes))) for v in values]


def _check_ranges(copy_ranges: list[CopyRange], nbytes: int) -> None:
    _checks.list_of(CopyRange, "copy_ranges", copy_ranges)
    for part in copy_ranges:
        _checks.exactly(
            int, src_offset=part.src_offset, dst_offset=part.dst_offset, length=part.length
        )
    ascending = sorted(copy_ranges, key=lambda part: part.dst_offset)
    for part in ascending:
        if not 0 <= part.dst_offset < part.dst_offset + part.length <= nbytes:
            raise RuntimeError(f"{part} is empty, or lies outside the tensor of {nbytes} bytes")
    for first, second in itertools.pairwise(ascending):
        if first.dst_offset + first.length > second.dst_offset:
            raise RuntimeError(f"{first} and {second} overlap in the tensor")
