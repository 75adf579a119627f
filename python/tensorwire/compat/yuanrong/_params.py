"""`SetParam`, and what it means to the store."""

import enum
from typing import NamedTuple

from tensorwire.compat.yuanrong import _checks
from tensorwire.compat.yuanrong.object_client import CacheType, WriteMode


class ExistenceOpt(enum.Enum):
    """Has no effect on `mset_d2h`, which always keeps an existing value."""

    NONE = 0
    NX = 1


class SetParam:
    """Options of a host write. A `ttl_second` of 0 never expires."""

    def __init__(self) -> None:
        self.write_mode = WriteMode.NONE_L2_CACHE
        self.ttl_second = 0
        self.existence = ExistenceOpt.NONE
        self.cache_type = CacheType.MEMEORY


DEFAULT = SetParam()


class Lifetime(NamedTuple):
    evictable: bool
    ttl: float | None


def check_types(set_param: SetParam) -> None:
    _checks.exactly(SetParam, set_param=set_param)
    _checks.exactly(WriteMode, write_mode=set_param.write_mode)
    _checks.exactly(ExistenceOpt, existence=set_param.existence)
    _checks.exactly(CacheType, cache_type=set_param.cache_type)
    _checks.times(ttl_second=set_param.ttl_second)


def lifetime(write_mode: WriteMode, ttl_second: int) -> Lifetime:
    if write_mode in (WriteMode.WRITE_THROUGH_L2_CACHE, WriteMode.WRITE_BACK_L2_CACHE):
        raise RuntimeError(
            f"write mode {write_mode.name} needs a second-level cache, and there is none; "
            "use NONE_L2_CACHE or NONE_L2_CACHE_EVICT"
        )
    return Lifetime(write_mode is not WriteMode.NONE_L2_CACHE, ttl_second or None)
