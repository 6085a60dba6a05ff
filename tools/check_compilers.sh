#!/usr/bin/env bash
# Compiles the kernels with each supported NVRTC, and checks that an older one is refused.
# usage: check_compilers.sh COMPILE_KERNELS FOLDER_FOR_THE_COMPILERS SHARES
set -euo pipefail
program=$1
compilers=$2
shares=$3

# Prints the path of the library from the wheel that $1 names.
nvrtc() {
  local folder="$compilers/${1//[^0-9]/}"
  [ -d "$folder" ] || pip install --quiet --no-deps --target "$folder" "$1" >&2
  realpath "$(find "$folder" -name 'libnvrtc.so.*')"
}

share=0
for wheel in 'nvidia-cuda-nvrtc-cu12==12.8.*' 'nvidia-cuda-nvrtc-cu12==12.9.*' 'nvidia-cuda-nvrtc==13.0.*'; do
  library=$(nvrtc "$wheel")
  TURNOUT_NVRTC=$library "$program" --share $((share++)) "$shares"
done

library=$(nvrtc 'nvidia-cuda-nvrtc-cu12==12.6.*')
if message=$(TURNOUT_NVRTC=$library "$program" 2>&1); then
  echo "NVRTC 12.6 was not refused" >&2
  exit 1
fi
grep 'NVRTC 12.6 .* too old.* 12.8 or newer' <<<"$message"
