"""Carries the library's log records to the `tensorwire` logger."""

import ctypes
import logging

from tensorwire import _abi
from tensorwire._abi import lib
from tensorwire._errors import check

logger = logging.getLogger("tensorwire")
# Without a handler, `logging` prints warnings for programs that never asked for logs.
logger.addHandler(logging.NullHandler())

LEVELS = {
    _abi.TW_LOG_ERROR: logging.ERROR,
    _abi.TW_LOG_WARN: logging.WARNING,
    _abi.TW_LOG_INFO: logging.INFO,
    _abi.TW_LOG_DEBUG: logging.DEBUG,
    _abi.TW_LOG_TRACE: 5,
}


def collect(level: int) -> int:
    """Has the library collect records from `level` up. Gives the descriptor that signals them."""
    wanted = max((ours for ours in LEVELS if LEVELS[ours] >= level), default=_abi.TW_LOG_OFF)
    fd = ctypes.c_int()
    check(lib.tw_log_open(wanted, fd))
    return fd.value


def forward() -> None:
    """Hands the waiting records to `logging`."""
    entry = _abi.tw_log_record()
    for _ in range(_abi.TW_LOG_RECORDS_MAX):
        if lib.tw_log_next(entry) != _abi.TW_OK:
            return
        level, target, message = LEVELS[entry.level], entry.target.decode(), entry.message.decode()
        if entry.dropped:
            logger.warning("%d log records were dropped", entry.dropped)
        if logger.isEnabledFor(level):
            record = logger.makeRecord(logger.name, level, target, 0, message, (), None)
            created = entry.time_ns / 1e9
            record.relativeCreated += (created - record.created) * 1e3
            record.created, record.msecs = created, entry.time_ns // 10**6 % 1000
            logger.handle(record)
