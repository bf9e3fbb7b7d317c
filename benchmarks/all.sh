#!/usr/bin/env bash
# Every test and benchmark on the device that JAX finds; meant for a machine with a GPU.
set -uo pipefail
cd "$(dirname "$0")/.."
# Test workers, PyTorch and CuPy share the card.
export XLA_PYTHON_CLIENT_PREALLOCATE=false
python -m pytest -q -n auto --maxprocesses 12
tested=$?
python -m benchmarks --dtype float64 --rounds 1 &&
  python -m benchmarks fit gradient --dtype float32 --rounds 1 &&
  exit "$tested"
