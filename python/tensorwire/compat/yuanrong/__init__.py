"""The tensor clients of openYuanrong datasystem. Import this in place of `yr.datasystem`."""

from tensorwire.compat.yuanrong._future import FutureTimeoutException
from tensorwire.compat.yuanrong.ds_tensor_client import CopyRange, DsTensorClient
from tensorwire.compat.yuanrong.hetero_client import Blob, DeviceBlobList, Future, HeteroClient
from tensorwire.compat.yuanrong.kv_client import ExistenceOpt, KVClient, SetParam
from tensorwire.compat.yuanrong.object_client import CacheType, WriteMode

__all__ = [
    "Blob",
    "CacheType",
    "CopyRange",
    "DeviceBlobList",
    "DsTensorClient",
    "ExistenceOpt",
    "Future",
    "FutureTimeoutException",
    "HeteroClient",
    "KVClient",
    "SetParam",
    "WriteMode",
]
