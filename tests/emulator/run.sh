#!/usr/bin/env bash
# Runs a program with the emulator as its GPU.
# usage: run.sh BUILD_FOLDER PROGRAM [ARGUMENT...]
set -euo pipefail
folder=$(realpath "$1/tests/emulator")
shift
# The kernel cache cannot see the emulator's own headers, so each version of them has its own.
version=$(find "$(dirname "$0")" -name '*.cuh' -o -name '*.hpp' | sort | xargs cat | cksum | cut -d' ' -f1)
LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} TURNOUT_NVRTC=$folder/libcuda.so.1 \
  TURNOUT_CACHE_DIR=$folder/kernels-$version TURNOUT_REQUIRE_GPU=1 exec "$@"
