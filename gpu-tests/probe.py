"""Prints the folder of PyTorch's NCCL, or exits with the reason why there is no GPU to test."""

import ctypes
import sys
from pathlib import Path


def loaded(soname: str) -> Path | None:
    paths = (Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines())
    return next((path for path in paths if path.name.startswith(soname)), None)


def main() -> None:
    try:
        ctypes.CDLL("libcuda.so.1")
        import torch
    except (OSError, ImportError) as cause:
        sys.exit(str(cause))
    if loaded("libdoubles.so"):
        sys.exit("libcuda.so.1 is the test double")
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU")
    if not (nccl := loaded("libnccl.so")):
        sys.exit(f"PyTorch {torch.__version__} has no shared NCCL library")
    print(nccl.parent)


if __name__ == "__main__":
    main()
