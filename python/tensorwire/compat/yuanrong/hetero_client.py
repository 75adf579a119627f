"""`HeteroClient`, which names memory by raw addresses, and its blob lists."""

from dataclasses import dataclass

import tensorwire as tw
from tensorwire.compat.yuanrong import _checks, _params
from tensorwire.compat.yuanrong._client import BlobClient
from tensorwire.compat.yuanrong._future import Future
from tensorwire.compat.yuanrong._params import SetParam
from tensorwire.compat.yuanrong._value import Value

__all__ = ["Blob", "DeviceBlobList", "Future", "HeteroClient"]


@dataclass(eq=False)
class Blob:
    """`size` bytes of host or device memory at `dev_ptr`, which the caller keeps alive."""

    dev_ptr: int
    size: int

    def get_dev_ptr(self) -> int:
        return self.dev_ptr

    def get_size(self) -> int:
        return self.size

    def set_dev_ptr(self, dev_ptr: int) -> None:
        self.dev_ptr = dev_ptr

    def set_size(self, size: int) -> None:
        self.size = size


@dataclass(eq=False)
class DeviceBlobList:
    """The blobs of one key. A device read starts `src_offset` bytes into each source blob."""

    dev_idx: int
    blob_list: list[Blob]
    src_offset: int = 0

    def get_blobs(self) -> list[Blob]:
        return self.blob_list

    def get_blob_list(self) -> list[Blob]:
        return self.blob_list

    def get_dev_idx(self) -> int:
        return self.dev_idx

    def append_blob(self, blob: Blob) -> None:
        _checks.exactly(Blob, blob=blob)
        self.blob_list.append(blob)

    def set_dev_idx(self, dev_idx: int) -> None:
        self.dev_idx = dev_idx

    def set_src_offset(self, src_offset: int) -> None:
        self.src_offset = src_offset


class HeteroClient(BlobClient):
    """As `DsTensorClient`, with a list of blobs for each key. `init` connects."""

    def __init__(
        self,
        host: str,
        port: int,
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
        enable_remote_h2d: bool = False,
        *,
        enable_exclusive_connection: bool = False,
    ) -> None:
        _checks.exactly(
            bool,
            enable_cross_node_connection=enable_cross_node_connection,
            enable_remote_h2d=enable_remote_h2d,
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

    def mset_d2h(
        self,
        keys: list[str],
        data_blob_list: list[DeviceBlobList],
        set_param: SetParam = _params.DEFAULT,
    ) -> None:
        """Copies into the host namespace. A key that exists keeps its old value."""
        self._mset(keys, _values(data_blob_list), set_param)

    def mget_h2d(
        self, keys: list[str], data_blob_list: list[DeviceBlobList], sub_timeout_ms: int
    ) -> list[str]:
        """Fills blobs of the stored sizes from the host namespace, and gives the failed keys."""
        return self._mget(keys, _values(data_blob_list), sub_timeout_ms)

    def async_mset_d2h(
        self,
        keys: list[str],
        data_blob_list: list[DeviceBlobList],
        set_param: SetParam = _params.DEFAULT,
    ) -> Future:
        """Starts `mset_d2h`."""
        return self._async_mset(keys, _values(data_blob_list), set_param)

    def async_mget_h2d(
        self, keys: list[str], data_blob_list: list[DeviceBlobList], sub_timeout_ms: int = 0
    ) -> Future:
        """Starts `mget_h2d`."""
        return self._async_mget(keys, _values(data_blob_list), sub_timeout_ms)

    def mset_d2h_from_multi_buffers(
        self,
        keys: list[str],
        addrs: list[list[int]],
        sizes: list[list[int]],
        set_param: SetParam = _params.DEFAULT,
    ) -> None:
        """`mset_d2h`, where `addrs[i]` and `sizes[i]` are the blobs of `keys[i]`."""
        _params.check_types(set_param)
        self._mset(keys, _buffers(keys, addrs, sizes), set_param)

    def mget_h2d_from_multi_buffers(
        self,
        keys: list[str],
        addrs: list[list[int]],
        sizes: list[list[int]],
        sub_timeout_ms: int = 0,
    ) -> list[str]:
        """`mget_h2d`, where `addrs[i]` and `sizes[i]` are the blobs of `keys[i]`."""
        _checks.times(sub_timeout_ms=sub_timeout_ms)
        return self._mget(keys, _buffers(keys, addrs, sizes), sub_timeout_ms)

    def batch_is_exist(self, keys: list[str]) -> list[int]:
        """`exist`, as 1 or 0."""
        return list(map(int, self.exist(keys)))

    def pre_register_device_memory(self, dev_ptrs: list[int], sizes: list[int]) -> None:
        """Only checks its arguments: memory is looked up at each use."""
        _spans("dev_ptrs", dev_ptrs, "sizes", sizes)
        self._connected()

    def dev_mset(self, keys: list[str], data_blob_list: list[DeviceBlobList]) -> list[str]:
        """Lends the blobs until their keys are deleted, and gives the failed keys."""
        return self._dev_mset(keys, _values(data_blob_list))

    def dev_mget(
        self, keys: list[str], data_blob_list: list[DeviceBlobList], sub_timeout_ms: int = 0
    ) -> list[str]:
        """Reads from a holder, and gives the failed keys. See also `relay_reads`."""
        return self._dev_mget(keys, _values(data_blob_list), sub_timeout_ms)

    def dev_publish(self, keys: list[str], data_blob_list: list[DeviceBlobList]) -> list[Future]:
        """Offers each key to one receiver. Its future completes when it has been taken."""
        return self._dev_send(keys, _values(data_blob_list))

    def dev_subscribe(self, keys: list[str], data_blob_list: list[DeviceBlobList]) -> list[Future]:
        """Takes each key from its sender, for whom it waits 20 s."""
        return self._dev_recv(keys, _values(data_blob_list))


def _values(data_blob_list: list[DeviceBlobList]) -> list[Value]:
    _checks.list_of(DeviceBlobList, "data_blob_list", data_blob_list)
    values = []
    devices: dict[int, str] = {}
    for blobs in data_blob_list:
        _checks.exactly(int, dev_idx=blobs.dev_idx, src_offset=blobs.src_offset)
        _checks.list_of(Blob, "blob_list", blobs.blob_list)
        addresses = [blob.dev_ptr for blob in blobs.blob_list]
        sizes = [blob.size for blob in blobs.blob_list]
        _checks.list_of(int, "the addresses and sizes of blobs", addresses + sizes)
        if blobs.dev_idx not in devices:
            devices[blobs.dev_idx] = _device_of(addresses)
        values.append(Value(addresses, sizes, None, blobs.src_offset, devices[blobs.dev_idx]))
    return values


def _device_of(addresses: list[int]) -> str:
    """An index names neither a vendor nor host memory, so the first address decides for all."""
    return tw.device_of(addresses[0]) if addresses and 0 < addresses[0] < 2**64 else "cpu"


def _buffers(keys: list[str], addrs: list[list[int]], sizes: list[list[int]]) -> list[Value]:
    _checks.list_of(str, "keys", keys)
    _checks.list_of(list, "addrs", addrs)
    _checks.list_of(list, "sizes", sizes)
    if not keys or not len(keys) == len(addrs) == len(sizes):
        raise ValueError(
            f"keys, addrs and sizes must have one length above 0, not {len(keys)}, {len(addrs)} "
            f"and {len(sizes)}"
        )
    values = [_spans(f"addrs[{i}]", addrs[i], f"sizes[{i}]", sizes[i]) for i in range(len(keys))]
    device = _device_of(addrs[0])
    return values if device == "cpu" else [value._replace(device=device) for value in values]


def _spans(addresses_name: str, addresses: list[int], sizes_name: str, sizes: list[int]) -> Value:
    _checks.list_of(int, addresses_name, addresses)
    _checks.list_of(int, sizes_name, sizes)
    if not sizes or len(addresses) != len(sizes):
        raise ValueError(
            f"{addresses_name} and {sizes_name} must have one length above 0, not "
            f"{len(addresses)} and {len(sizes)}"
        )
    return Value(addresses, sizes)
