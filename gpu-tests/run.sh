#!/bin/sh
# run.sh test|bench LIBRARY [OPTION...]: runs on this machine's GPU. It builds and downloads nothing,
# and needs only a Python with PyTorch, NumPy and pytest. See docs/gpu-tests.md.
# run.sh probe: says why that cannot be done here, and then fails.
set -eu
cd "$(dirname "$0")/.."
python=${GPU_PYTHON:-python3}

if [ "$1" = probe ]; then
    exec "$python" gpu-tests/probe.py >/dev/null
fi
task=$1 library=$2
shift 2
nccl_folder=$("$python" gpu-tests/probe.py)

export TENSORWIRE_LIBRARY="$library" PYTHONPATH="$PWD/python${PYTHONPATH:+:$PYTHONPATH}"
export LD_LIBRARY_PATH="$nccl_folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export DOUBLES_ON_HARDWARE=1 PYTHONUNBUFFERED=1

if [ "$task" = bench ]; then
    exec timeout 540 "$python" -m bench.gpu "$@"
fi
# The second run says something even if the first has failed.
status=0
timeout 300 "$python" -m pytest -v -rP gpu-tests "$@" || status=$?
timeout 240 "$python" -m pytest -v -m real doubles/tests "$@" || status=$?
exit $status
