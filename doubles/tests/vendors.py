"""One device of either vendor, driven through the raw ABI as a correct program would."""

import ctypes
import os
import struct
import time
from ctypes import byref, c_uint64

IN_PROGRESS = 7
AGAIN = 20
OPERATORS = ["sum", "product", "max", "min"]


class VendorError(Exception):
    def __init__(self, name, code):
        super().__init__(f"{name} returned {code}")
        self.code = code


def by_value(data):
    class Opaque(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_ubyte * len(data)),)

    return Opaque.from_buffer_copy(data)


def words(*values):
    return struct.pack(f"{len(values)}Q", *values)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)
    return result


class Device:
    def __init__(self, folder, *sonames):
        self._libraries = [ctypes.CDLL(os.path.join(folder, soname)) for soname in sonames]

    def status(self, name, *arguments):
        """Every integer goes as 64 bits, which also serves narrower parameters."""
        library = self._libraries[name.startswith(("nccl", "Hccl"))]
        return library[name](*(c_uint64(a) if isinstance(a, int) else a for a in arguments))

    def call(self, name, *arguments, allow=0):
        if (code := self.status(name, *arguments)) not in (0, allow):
            raise VendorError(name, code)
        return code

    def make(self, name, *arguments):
        """The result of a function whose first parameter is its output."""
        out = c_uint64()
        self.call(name, byref(out), *arguments)
        return out.value

    def prepare(self, scratch_bytes):
        self.main, self._side = self.stream(), self.stream()
        self._scratch = self.pinned(scratch_bytes)

    def holding(self, data):
        address = self.alloc(len(data))
        ctypes.memmove(self._scratch, data, len(data))
        self.copy(address, self._scratch, len(data), self._side, "h2d")
        self.sync(self._side)
        return address

    def read(self, address, length):
        self.copy(self._scratch, address, length, self._side, "d2h")
        self.sync(self._side)
        return ctypes.string_at(self._scratch, length)

    def send(self, comm, peer, address, length, stream=None):
        self.exchange(comm, [("send", peer, address, length)], stream)

    def recv(self, comm, peer, address, length, stream=None):
        self.exchange(comm, [("recv", peer, address, length)], stream)


class Cuda(Device):
    kind = "cuda"
    DTYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32")

    def __init__(self, folder, ordinal):
        super().__init__(folder, "libcuda.so.1", "libnccl.so.2")
        self.call("cuInit", 0)
        self.context = self.make("cuDevicePrimaryCtxRetain", ordinal)
        self.bind()

    def bind(self):
        self.call("cuCtxPushCurrent_v2", self.context)

    def alloc(self, length):
        return self.make("cuMemAlloc_v2", length)

    def free(self, address):
        self.call("cuMemFree_v2", address)

    def pinned(self, length):
        return self.make("cuMemHostAlloc", length, 1)

    def stream(self, flags=1):
        return self.make("cuStreamCreate", flags)

    def destroy_stream(self, stream):
        self.call("cuStreamDestroy_v2", stream)

    def sync(self, stream=None):
        self.call("cuStreamSynchronize", stream or self.main)

    def record(self, stream):
        event = self.make("cuEventCreate", 2)
        self.call("cuEventRecord", event, stream)
        return event

    def has_fired(self, event):
        return self.call("cuEventQuery", event, allow=600) == 0

    def wait_for(self, stream, event):
        self.call("cuStreamWaitEvent", stream, event, 0)

    def copy(self, target, source, length, stream, _kind="d2d"):
        self.call("cuMemcpyAsync", target, source, length, stream)

    def attribute(self, number, address):
        return self.make("cuPointerGetAttribute", number, address)

    def export(self, address):
        handle = ctypes.create_string_buffer(64)
        self.call("cuIpcGetMemHandle", handle, address)
        return handle.raw

    def open(self, handle):
        return self.make("cuIpcOpenMemHandle_v2", by_value(handle), 1)

    def new_id(self):
        unique = ctypes.create_string_buffer(128)
        self.call("ncclGetUniqueId", unique)
        return unique.raw

    def begin_init(self, unique, rank, size, *, blocking=0, unset=-(2**31), magic=0xCAFEBEEF):
        fields = [80, magic, 22809, blocking, *[unset] * 3, 0, unset, unset, 0, *[unset] * 6]
        config, comm = struct.pack("QIIiiiiPiiP6i", *fields), c_uint64()
        arguments = [byref(comm), size, by_value(unique), rank, config]
        self.call("ncclCommInitRankConfig", *arguments, allow=IN_PROGRESS)
        return comm.value

    def init(self, unique, rank, size, **config):
        comm = self.begin_init(unique, rank, size, **config)
        self.settle(comm)
        return comm

    def state(self, comm):
        state = ctypes.c_int()
        self.call("ncclCommGetAsyncError", comm, byref(state))
        return state.value

    def settle(self, comm):
        eventually(lambda: self.state(comm) != IN_PROGRESS)
        if code := self.state(comm):
            raise VendorError("the communicator", code)

    def begin_exchange(self, comm, items, stream=None):
        self.call("ncclGroupStart")
        for verb, peer, address, length in items:
            self.call("nccl" + verb.title(), address, length, 1, peer, comm, stream or self.main)
        return self.call("ncclGroupEnd", allow=IN_PROGRESS)

    def exchange(self, comm, items, stream=None):
        self.begin_exchange(comm, items, stream)
        self.settle(comm)

    def reduce(self, name, comm, source, target, count, dtype, operator):
        codes = self.DTYPES.index(dtype), OPERATORS.index(operator)
        self.call("nccl" + name, source, target, count, *codes, comm, self.main, allow=IN_PROGRESS)
        self.settle(comm)

    def abort(self, comm):
        self.call("ncclCommAbort", comm)

    def destroy(self, comm):
        self.call("ncclCommFinalize", comm, allow=IN_PROGRESS)
        self.settle(comm)
        self.call("ncclCommDestroy", comm)


class Ascend(Device):
    kind = "npu"
    DTYPES = ("int8", "int16", "int32", "float16", "float32", "int64")

    def __init__(self, folder, ordinal):
        super().__init__(folder, "libascendcl.so", "libhccl.so")
        self.call("aclInit", None, allow=100002)
        self.call("aclrtSetDevice", ordinal)
        self.context = self.make("aclrtGetCurrentContext")

    def bind(self):
        self.call("aclrtSetCurrentContext", self.context)

    def alloc(self, length):
        return self.make("aclrtMalloc", length, 0)

    def free(self, address):
        self.call("aclrtFree", address)

    def pinned(self, length):
        return self.make("aclrtMallocHost", length)

    def stream(self):
        return self.make("aclrtCreateStream")

    def destroy_stream(self, stream):
        self.call("aclrtDestroyStream", stream)

    def sync(self, stream=None):
        self.call("aclrtSynchronizeStreamWithTimeout", stream or self.main, -1)

    def record(self, stream):
        event = self.make("aclrtCreateEventExWithFlag", 1)
        self.call("aclrtRecordEvent", event, stream)
        return event

    def has_fired(self, event):
        status = ctypes.c_int()
        self.call("aclrtQueryEventStatus", event, byref(status))
        return status.value == 1

    def wait_for(self, stream, event):
        self.call("aclrtStreamWaitEvent", stream, event)

    def copy(self, target, source, length, stream, kind="d2d"):
        kind = 1 + ["h2d", "d2h", "d2d"].index(kind)
        self.call("aclrtMemcpyAsync", target, length, source, length, kind, stream)

    def new_id(self):
        info = ctypes.create_string_buffer(4108)
        self.call("HcclGetRootInfo", info)
        return info.raw

    def init(self, info, rank, size, *, megabytes=10, magic=0xF0F0F0F0):
        config = struct.pack("QIIQI264xII12x", 312, magic, 6, 0, megabytes, 2**32 - 1, 2**32 - 1)
        comm = c_uint64()
        self.call("HcclCommInitRootInfoConfig", size, info, rank, config, byref(comm))
        return comm.value

    def state(self, comm):
        state = ctypes.c_int()
        self.call("HcclGetCommAsyncError", comm, byref(state))
        return state.value

    def exchange(self, comm, items, stream=None):
        stream = stream or self.main
        if len(items) == 1:
            [(verb, peer, address, length)] = items
            self.call("Hccl" + verb.title(), address, length, 7, peer, comm, stream)
        else:
            packed = [struct.pack("iQQiI", v == "recv", a, n, 7, peer) for v, peer, a, n in items]
            self.call("HcclBatchSendRecv", b"".join(packed), len(items), comm, stream)

    def reduce(self, name, comm, source, target, count, dtype, operator):
        codes = self.DTYPES.index(dtype), OPERATORS.index(operator)
        self.call("Hccl" + name, source, target, count, *codes, comm, self.main)

    def abort(self, comm):
        self.call("aclrtStreamAbort", self.main)
        self.destroy(comm)

    def destroy(self, comm):
        eventually(lambda: self.call("HcclCommDestroy", comm, allow=AGAIN) == 0)
