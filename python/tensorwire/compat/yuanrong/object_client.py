"""The enums that say how a host value is kept."""

import enum

__all__ = ["CacheType", "WriteMode"]


class WriteMode(enum.Enum):
    """The `_EVICT` modes let the store drop the value when memory is short.

    There is no second-level cache, so the two modes that promise one are refused.
    """

    NONE_L2_CACHE = 0
    WRITE_THROUGH_L2_CACHE = 1
    WRITE_BACK_L2_CACHE = 2
    NONE_L2_CACHE_EVICT = 3
    WRITE_BACK_L2_CACHE_EVICT = 4


class CacheType(enum.Enum):
    """Has no effect: a node with a spill folder moves cold values to disk by itself."""

    MEMEORY = 0  # Callers spell it so.
    DISK = 1
