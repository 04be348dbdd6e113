#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer's memcheck, initcheck and racecheck. Needs a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."

# Without torch's caching allocator, an overrun leaves its allocation.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
runs=()
for tool in memcheck initcheck racecheck; do
  # cuda-bindings probes for API entry points, and the sanitizer would report each miss.
  compute-sanitizer --tool "$tool" --report-api-errors no --error-exitcode 1 \
    "${PYTHON:-python3}" -m pytest -q -p no:cacheprovider --require-gpu tests/ops/test_exact_allocations.py 2>&1 |
    sed "s/^/$tool: /" &
  runs+=($!)
done
status=0
for run in "${runs[@]}"; do
  wait "$run" || status=1
done
exit "$status"
