"""The `torch.distributed` backend "tensorwire", for tensors in host memory.

PyTorch 2.14 and later find it by name. For earlier ones, import this module first.
"""

import torch.distributed as dist

from tensorwire.distributed._backend import NAME, Backend

__all__ = ["Backend", "register"]


def register() -> None:
    """Makes the backend known to PyTorch. Importing this module has done that."""
    dist.Backend.register_backend(NAME, Backend, devices=["cpu"])


register()
