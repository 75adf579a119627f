"""What the tests need of a framework, from PyTorch or from the doubles. Tensors hold int32."""

import contextlib
import math

import numpy as np
from forked_ranks import ON_HARDWARE
from vendors import Cuda

import doubles
import tensorwire as tw

# Importing torch starts no CUDA, so the ranks can still be forked.
if ON_HARDWARE:
    import torch

CYCLES_PER_SECOND = 2_000_000_000


def numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-(2**20), 2**20, shape, dtype=np.int32)


class TorchGpu(Cuda):
    def tensor(self, array):
        tensor = torch.from_numpy(array).cuda()
        torch.cuda.synchronize()
        return tensor

    def unexportable(self, array):
        configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        (configure or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")
        return self.tensor(array)

    def pinned_tensor(self, array):
        return torch.from_numpy(array).pin_memory()

    def array(self, tensor):
        return tensor.cpu().numpy()

    def address(self, tensor):
        return tensor.data_ptr()

    def window(self, tensor, shape, strides, offset):
        return tensor.as_strided(shape, strides, offset)

    def release(self, tensor):
        tensor.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def long_kernel(self, seconds):
        """Returns the new stream that it runs on."""
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))
        return stream.cuda_stream

    @contextlib.contextmanager
    def filling_late(self, tensor, array):
        """Gives the `stream` argument that is behind a long kernel and then the fill."""
        values = self.tensor(array)
        with torch.cuda.stream(torch.cuda.ExternalStream(self.long_kernel(1.0))):
            tensor.copy_(values)
            yield None
        torch.cuda.synchronize()


class SimulatedGpu(Cuda):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._memory = {}

    def tensor(self, array, exportable=True):
        memory = doubles.Memory("cuda:0", array.nbytes, exportable=exportable)
        memory.write(0, array)
        tensor = tw.from_pointer(memory.address, array.shape, "int32", "cuda:0")
        self._memory[tensor] = memory
        return tensor

    def unexportable(self, array):
        return self.tensor(array, exportable=False)

    def pinned_tensor(self, array):
        address = self.pinned(array.nbytes)
        doubles.write(address, array)
        return np.ctypeslib.as_array(
            (np.ctypeslib.as_ctypes_type(np.int32) * array.size).from_address(address)
        )

    def array(self, tensor):
        data = doubles.read(self.address(tensor), 4 * math.prod(tensor.shape))
        return np.frombuffer(data, np.int32).reshape(tensor.shape)

    def address(self, tensor):
        return self._memory[tensor].address

    def window(self, tensor, shape, strides, offset):
        return tw.from_pointer(self.address(tensor) + 4 * offset, shape, "int32", "cuda:0", strides)

    def release(self, tensor):
        self._memory.pop(tensor).free()

    def long_kernel(self, seconds):
        self._stream = doubles.Stream("cuda:0")
        self._stream.delay(seconds)
        return self._stream.handle

    @contextlib.contextmanager
    def filling_late(self, tensor, array):
        handle = self.long_kernel(0.5)
        self._stream.write(self.address(tensor), array)
        yield handle


Gpu = TorchGpu if ON_HARDWARE else SimulatedGpu
