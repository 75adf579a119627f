"""Unpacks the headers of the vendors' pinned wheels into a folder. They are never committed."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

WHEELS = {
    "nccl": "nvidia-nccl-cu12==2.28.9",
    "cuda-12": "nvidia-cuda-runtime-cu12==12.8.90",
    "cuda-13": "nvidia-cuda-runtime==13.0.96",
    "cann-8.3": "torch-npu==2.7.1",
    "cann-8.5": "torch-npu==2.11.0",
}
WANTED = ("/nccl.h", "/cuda.h", "/third_party/hccl/", "/third_party/acl/inc/")
# The same wheels on every machine.
TAGS = ["--python-version=3.11", *(f"--platform=manylinux_2_{n}_x86_64" for n in (17, 18, 28))]
# All that nccl.h needs of the CUDA toolkit.
STAND_INS = {
    "cuda_fp16.h": "",
    "cuda_runtime.h": "#include <stddef.h>\ntypedef struct CUstream_st *cudaStream_t;\n",
}


def unpack(requirement: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "download"]
        options = ["--no-deps", "--only-binary=:all:", *TAGS, "--dest", downloads]
        subprocess.run([*pip, *options, requirement], check=True)
        [path] = Path(downloads).iterdir()
        with zipfile.ZipFile(path) as wheel:
            names = [name for name in wheel.namelist() if any(part in name for part in WANTED)]
            wheel.extractall(folder, names)


def main() -> None:
    root = Path(sys.argv[1])
    for name, requirement in WHEELS.items():
        unpack(requirement, root / name)
    for name, text in STAND_INS.items():
        (root / "nccl" / name).write_text(text)


if __name__ == "__main__":
    main()
