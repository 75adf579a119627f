"""The parts of `tensorwire.h` that this package uses, and the library that implements them.

A handle is a struct of one `uint64_t`, which 64-bit Linux passes exactly like that integer.
"""

import ctypes
import os
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_size_t, c_void_p
from ctypes import c_int32 as i32
from ctypes import c_int64 as i64
from ctypes import c_uint8 as u8
from ctypes import c_uint16 as u16
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from pathlib import Path
from types import SimpleNamespace
from typing import Any

TW_OK = 0
TW_PENDING = 1
TW_FOREVER = 2**63 - 1
TW_NO_STORE = TW_NO_STREAM = TW_TO_END = TW_WHOLE_SOURCE = 2**64 - 1
TW_IF_EXISTS_REPLACE, TW_IF_EXISTS_KEEP, TW_IF_EXISTS_ERROR = range(3)
TW_REDUCE_SUM, TW_REDUCE_PRODUCT, TW_REDUCE_MIN, TW_REDUCE_MAX = range(4)
TW_DTYPE_NAME_BYTES = 64
TW_DEVICE_CPU, TW_DEVICE_CUDA, TW_DEVICE_NPU = 1, 2, 12
TW_DLPACK_READ_ONLY, TW_DLPACK_IS_COPIED = 1, 2
TW_LOG_RECORDS_MAX = 4096
TW_LOG_OFF, TW_LOG_ERROR, TW_LOG_WARN, TW_LOG_INFO, TW_LOG_DEBUG, TW_LOG_TRACE = range(6)


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Sized(Structure):
    """A struct that starts with its own size."""

    def __init__(self, **fields: object) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class tw_dtype(Structure):
    _fields_ = _fields(code=u8, bits=u8, lanes=u16)


class tw_device(Structure):
    _fields_ = _fields(device_type=i32, device_id=i32)


class tw_dltensor(Structure):
    _fields_ = _fields(
        data=c_void_p,
        device=tw_device,
        ndim=i32,
        dtype=tw_dtype,
        shape=POINTER(i64),
        strides=POINTER(i64),
        byte_offset=u64,
    )


DELETER = ctypes.CFUNCTYPE(None, c_void_p)


class tw_dlmanaged(Structure):
    _fields_ = _fields(dl_tensor=tw_dltensor, manager_ctx=c_void_p, deleter=DELETER)


class tw_dlmanaged_versioned(Structure):
    _fields_ = _fields(
        version_major=u32,
        version_minor=u32,
        manager_ctx=c_void_p,
        deleter=DELETER,
        flags=u64,
        dl_tensor=tw_dltensor,
    )


class tw_node_options(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        listen=c_char_p,
        advertise=c_char_p,
        token=c_char_p,
        lease_ns=i64,
        store_bytes=u64,
        spill_dir=c_char_p,
        spill_bytes=u64,
        join=c_char_p,
        labels=c_char_p,
        resources=c_char_p,
        nics=c_char_p,
    )


class tw_peer_options(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        token=c_char_p,
        transports=c_char_p,
        device=c_char_p,
        listen=c_char_p,
        advertise=c_char_p,
        stall_timeout_ns=i64,
        nics=c_char_p,
    )


class tw_tensor_options(Sized):
    _fields_ = _fields(struct_size=c_size_t, device=c_char_p)


class tw_view_options(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        read_only=u64,
        release_queue=u64,
        release_tag=u64,
        release_tags=POINTER(u64),
        device=c_char_p,
    )


class tw_put_options(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        if_exists=u32,
        evictable=u32,
        ttl_ns=i64,
        meta=c_char_p,
        meta_len_bytes=c_size_t,
        require=c_char_p,
        prefer=c_char_p,
        copies=u64,
    )


class tw_reserve_options(Sized):
    _fields_ = _fields(
        struct_size=c_size_t, require=c_char_p, prefer=c_char_p, resources=c_char_p, count=u64
    )


class tw_pool_usage(Sized):
    _fields_ = _fields(
        struct_size=c_size_t, len_bytes=u64, free_bytes=u64, largest_hole_bytes=u64, waiting=u64
    )


class tw_stats(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        offers=u64,
        ops=u64,
        links=u64,
        transports=u64,
        nics=u64,
    )


class tw_op_info(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        verb=c_char_p,
        age_ns=i64,
        key=c_char_p,
        keys_left=u64,
        group=c_char_p,
        tag=i64,
        waits_for=c_char_p,
        peers=POINTER(u64),
        peer_count=c_size_t,
        ranks=POINTER(u32),
    )


class tw_nic_stats(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        name=c_char_p,
        read_bytes=u64,
        packed_bytes=u64,
        requests=u64,
        doorbells=u64,
        registrations=u64,
        failures=u64,
    )


class tw_transport_stats(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        sent_bytes=u64,
        received_bytes=u64,
        inline_bytes=u64,
        mapped_bytes=u64,
        readv_bytes=u64,
        streamed_bytes=u64,
    )


class tw_view_info(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        dtype=tw_dtype,
        writable=u32,
        ndim=c_size_t,
        shape=POINTER(i64),
        len_bytes=u64,
    )


class tw_receipt(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        status=i32,
        failed_count=u32,
        message=c_char_p,
        bytes=u64,
        transports=u64,
        key_count=c_size_t,
        listed_count=c_size_t,
        node_count=c_size_t,
    )


class tw_key_receipt(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        key=c_char_p,
        message=c_char_p,
        version=u64,
        status=i32,
        has_tensor=u32,
    )


class tw_stat(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        key=c_char_p,
        found=u8,
        complete=u8,
        raw=u8,
        sent=u8,
        dtype=tw_dtype,
        ndim=c_size_t,
        shape=POINTER(i64),
        len_bytes=u64,
        version=u64,
        sources=u64,
        meta=c_void_p,
        meta_len_bytes=c_size_t,
        versions=POINTER(u64),
        version_count=c_size_t,
        stored=u64,
    )


class tw_node_info(Sized):
    _fields_ = _fields(
        struct_size=c_size_t,
        id=u64,
        address=c_char_p,
        host=c_char_p,
        leader=u64,
        peers=u64,
        keys=u64,
        store_bytes=u64,
        store_used_bytes=u64,
        spill_bytes=u64,
        spill_used_bytes=u64,
        values=u64,
        label_count=c_size_t,
        resource_count=c_size_t,
    )


class tw_log_record(Sized):
    _fields_ = _fields(
        struct_size=c_size_t, level=u32, dropped=u32, time_ns=i64, target=c_char_p, message=c_char_p
    )


_U64S, _I64S, _POINTERS = POINTER(u64), POINTER(i64), POINTER(c_void_p)
_VIEW_OPTIONS = POINTER(tw_view_options)

# The argument types of functions that return a status, and may wait or work in bulk. They release
# the GIL.
_SLOW: dict[str, tuple[Any, ...]] = {
    "tw_node_start": (POINTER(tw_node_options), _U64S),
    "tw_node_close": (u64,),
    "tw_node_free": (u64,),
    "tw_peer_connect": (c_char_p, POINTER(tw_peer_options), _U64S),
    "tw_peer_stats": (u64, POINTER(tw_stats)),
    "tw_peer_nic_stats": (u64, c_size_t, POINTER(tw_nic_stats)),
    "tw_peer_transport_stats": (u64, u32, POINTER(tw_transport_stats)),
    "tw_peer_ops": (u64, _U64S, POINTER(c_size_t)),
    "tw_op_list_get": (u64, c_size_t, POINTER(tw_op_info)),
    "tw_op_list_free": (u64,),
    "tw_peer_register": (u64, _U64S, c_size_t, _U64S),
    "tw_peer_close": (u64,),
    "tw_peer_free": (u64,),
    "tw_peer_create_async": (u64, POINTER(c_char_p), _U64S, c_size_t, i64, _U64S),
    "tw_peer_list_async": (u64, c_char_p, _U64S),
    "tw_peer_nodes_async": (u64, _U64S),
    "tw_peer_reserve_async": (u64, i64, POINTER(tw_reserve_options), _U64S, _U64S),
    "tw_reservation_is_held": (u64, POINTER(u8)),
    "tw_reservation_why_pending": (u64, c_size_t, c_char_p),
    "tw_reservation_release": (u64,),
    "tw_reservation_free": (u64,),
    "tw_peer_group_async": (u64, c_char_p, u32, u32, i64, _U64S, _U64S),
    "tw_group_from_env_async": (c_char_p, i64, POINTER(tw_peer_options), _U64S, _U64S, _U64S),
    "tw_group_send_async": (u64, u64, u32, u32, _U64S),
    "tw_group_recv_async": (u64, u64, u32, u32, _U64S),
    "tw_group_barrier_async": (u64, _U64S),
    "tw_group_broadcast_async": (u64, u64, u32, _U64S),
    "tw_group_all_reduce_async": (u64, u64, u32, _U64S),
    "tw_group_all_gather_async": (u64, u64, u64, _U64S),
    "tw_group_reduce_scatter_async": (u64, u64, u64, u32, _U64S),
    "tw_group_all_to_all_async": (u64, u64, u64, _U64S, _U64S, _U64S),
    "tw_group_close": (u64,),
    "tw_group_free": (u64,),
    "tw_tensor_empty": (tw_dtype, _I64S, c_size_t, POINTER(tw_tensor_options), _U64S),
    "tw_tensor_free": (u64,),
    "tw_tensor_copy_on_write": (u64, _U64S),
    "tw_view_from_dltensors": (_POINTERS, c_size_t, _VIEW_OPTIONS, _U64S),
    "tw_view_from_versioned": (_POINTERS, c_size_t, _VIEW_OPTIONS, _U64S),
    "tw_view_from_spans": (_POINTERS, _U64S, c_size_t, _VIEW_OPTIONS, _U64S),
    "tw_view_copy_to": (u64, c_size_t, c_void_p),
    "tw_view_copy_from": (u64, c_char_p, c_size_t),
    "tw_view_after": (_U64S, c_size_t, u64, _U64S),
    "tw_device_count": (c_char_p, POINTER(u32)),
    "tw_view_free_many": (_U64S, c_size_t),
    "tw_op_wait": (u64, i64),
    "tw_op_wait_keys": (u64, POINTER(c_size_t), c_size_t, i64),
    "tw_op_cancel": (u64,),
    "tw_op_free": (u64,),
    "tw_pool_new_on": (c_char_p, u64, _U64S),
    "tw_pool_free": (u64,),
    "tw_request_wait": (u64, i64, _U64S),
    "tw_queue_poll": (u64, i64, c_size_t, _U64S, POINTER(c_size_t)),
}
# These keep the GIL, because taking it back from a busy thread costs milliseconds.
_QUICK: dict[str, tuple[Any, ...]] = {
    "tw_node_address": (u64, POINTER(c_char_p)),
    "tw_node_id": (u64, _U64S),
    "tw_peer_id": (u64, _U64S),
    "tw_peer_contact": (u64, POINTER(c_char_p)),
    "tw_group_name": (u64, POINTER(c_char_p)),
    "tw_group_rank": (u64, POINTER(u32)),
    "tw_group_size": (u64, POINTER(u32)),
    "tw_dtype_from_name": (c_char_p, POINTER(tw_dtype)),
    "tw_dtype_name": (tw_dtype, c_size_t, c_char_p),
    "tw_tensor_describe": (u64, POINTER(tw_dltensor)),
    "tw_tensor_view": (u64, _U64S),
    "tw_tensor_export": (u64, _POINTERS),
    "tw_tensor_export_versioned": (u64, _POINTERS),
    "tw_view_from_pointer": (c_void_p, tw_dtype, _I64S, _I64S, c_size_t, _VIEW_OPTIONS, _U64S),
    "tw_view_stack": (_U64S, c_size_t, _U64S),
    "tw_view_concat": (_U64S, c_size_t, _U64S),
    "tw_view_layer": (u64, u64, _U64S),
    "tw_view_shard": (u64, _I64S, _I64S, c_size_t, _U64S),
    "tw_view_raw": (u64, u64, u64, u64, _U64S),
    "tw_view_describe": (u64, POINTER(tw_view_info)),
    "tw_view_place": (u64, c_size_t, POINTER(i64), POINTER(i64), POINTER(u32)),
    "tw_view_free": (u64,),
    "tw_view_devices": (_U64S, c_size_t, POINTER(tw_device)),
    "tw_device_of": (c_void_p, POINTER(tw_device)),
    "tw_check_writable": (_POINTERS, c_size_t),
    "tw_op_detach": (u64,),
    "tw_op_notify": (u64, u64, u64),
    "tw_op_receipt": (u64, POINTER(tw_receipt)),
    "tw_op_statuses": (u64, c_size_t, POINTER(i32)),
    "tw_op_key": (u64, c_size_t, POINTER(tw_key_receipt)),
    "tw_op_tensor": (u64, c_size_t, _U64S),
    "tw_op_free_tensors": (u64,),
    "tw_op_stat": (u64, c_size_t, POINTER(tw_stat)),
    "tw_op_node": (u64, c_size_t, POINTER(tw_node_info)),
    "tw_op_node_label": (u64, c_size_t, c_size_t, POINTER(c_char_p), POINTER(c_char_p)),
    "tw_op_node_resource": (u64, c_size_t, c_size_t, POINTER(c_char_p), *[POINTER(c_double)] * 2),
    "tw_queue_new": (_U64S,),
    "tw_queue_fd": (u64, POINTER(c_int)),
    "tw_queue_push": (u64, u64),
    "tw_queue_free": (u64,),
    "tw_parse_size": (c_char_p, _U64S),
    "tw_pool_request": (u64, tw_dtype, _I64S, c_size_t, i64, _U64S),
    "tw_pool_stats": (u64, POINTER(tw_pool_usage)),
    "tw_request_free": (u64,),
    "tw_log_open": (u32, POINTER(c_int)),
    "tw_log_next": (POINTER(tw_log_record),),
}
# The result type comes first.
_VALUED: dict[str, tuple[Any, ...]] = {
    "tw_version": (c_char_p,),
    "tw_last_error": (c_char_p,),
    "tw_last_error_index": (i64,),
    "tw_transport_name": (c_char_p, u32),
}

PACKAGE = Path(__file__).resolve().parent
LIBRARY = os.environ.get("TENSORWIRE_LIBRARY") or str(PACKAGE / "libtensorwire.so.1")


def _load() -> SimpleNamespace:
    library = ctypes.CDLL(LIBRARY)
    prototypes = {
        **{name: ctypes.CFUNCTYPE(i32, *types) for name, types in _SLOW.items()},
        **{name: ctypes.PYFUNCTYPE(i32, *types) for name, types in _QUICK.items()},
        **{name: ctypes.PYFUNCTYPE(*types) for name, types in _VALUED.items()},
    }
    return SimpleNamespace(**{name: bind((name, library)) for name, bind in prototypes.items()})


try:
    lib = _load()
except (OSError, AttributeError) as cause:
    raise ImportError(
        f"cannot load the tensorwire library: {cause}; install the package with pip, or set "
        "TENSORWIRE_LIBRARY to a libtensorwire.so of the same release"
    ) from cause

# For a poll that does not wait. It keeps the GIL, so no other thread sees its outputs half written.
poll_now: Any = ctypes.cast(
    lib.tw_queue_poll,
    ctypes.PYFUNCTYPE(i32, *_SLOW["tw_queue_poll"]),
)
