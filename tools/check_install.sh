#!/usr/bin/env bash
# Installs Turnout as a user would, outside the checkout, and runs it.
# usage: check_install.sh BUILD_FOLDER [wheel] [sdist] [git] [cmake]
# `wheel` and `cmake` reuse what the build folder has compiled. The others start from nothing, and
# `git` takes the last commit.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
build=$(realpath "$1")
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

install_and_run() {
  python -m venv --clear --without-pip clean
  pip --python clean/bin/python install --quiet "$1"
  clean/bin/turnout run
  clean/bin/python -c 'import importlib.resources as r; assert "def linear(" in (r.files("turnout") / "_core.pyi").read_text()'
}

# usage: build_example NAME CMAKE_OPTION
build_example() {
  rm -rf "$1"
  cp -r "$root/examples/$1" .
  cmake -S "$1" -B "$1/build" -G Ninja "$2" >/dev/null
  cmake --build "$1/build" >/dev/null
}

run_nccl_example() {
  TURNOUT_NCCL_DEVICE=cpu nccl/build/ring | grep -x 'rank 0 received 300, and the sum is 321'
}

check_wheel() {
  pip wheel --quiet --no-deps --no-build-isolation --config-settings build-dir="$build" "$root"
  install_and_run ./turnout-*.whl
  package=-Dturnout_DIR=$(clean/bin/turnout paths cmake)
  build_example cpp "$package"
  cpp/build/moe_layer
  build_example nccl "$package"
  run_nccl_example
  # Without CMake, and the communication layer alone.
  lib=$(clean/bin/turnout paths lib)
  c++ -std=c++20 -xc++ "$root/examples/comm/all_reduce.cu" -I"$(clean/bin/turnout paths include)" \
    -L"$lib" -Wl,-rpath,"$lib" -lturnout -o all_reduce
  RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 ./all_reduce
}

check_sdist() {
  (cd "$root" && python -c 'import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])' "$scratch")
  install_and_run ./turnout-*.tar.gz
}

check_git() { install_and_run "git+file://$root"; }

# A program without Python must get what the Python package gets.
check_cmake() {
  cmake --install "$build" --component cpp --prefix first >/dev/null
  mv first moved
  build_example nccl -DCMAKE_PREFIX_PATH="$scratch/moved"
  run_nccl_example
  build_example cpp -DCMAKE_PREFIX_PATH="$scratch/moved"
  cpp/build/moe_layer
  python - <<'PYTHON'
import math, pathlib, subprocess
import numpy as np
import turnout as tn
from turnout.cli.run.sample import write_sample

write_sample(pathlib.Path())
layer = tn.Checkpoint(".").moe(0)
x = np.arange(16 * layer.hidden_size).reshape(16, -1) ** 2 % 251 / 64 - 2
expected = np.linalg.norm(layer(x.astype(np.float32)))
line = subprocess.check_output(["cpp/build/checkpoint_layer", "."], text=True)
print(line, end="")
assert math.isclose(float(line.split()[-1]), expected, rel_tol=2e-3), expected
PYTHON
}

for way; do
  echo "-- $way"
  "check_$way"
done
