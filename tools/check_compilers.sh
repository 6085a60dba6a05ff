#!/usr/bin/env bash
# Compiles the kernels with each supported NVRTC, and checks that an older one is refused.
# usage: check_compilers.sh COMPILE_KERNELS FOLDER_FOR_THE_COMPILERS SHARES
set -euo pipefail
program=$1
compilers=$2
shares=$3

# Prints the path of the file $2, by default NVRTC, from the wheel that $1 names.
from_wheel() {
  local folder="$compilers/${1//[^0-9]/}"
  [ -d "$folder" ] || pip install --quiet --no-deps --target "$folder" "$1" >&2
  realpath "$(find "$folder" -type f -name "${2:-libnvrtc.so.*}")"
}

cubins=$compilers/cubins
rm -rf "$cubins"
mkdir -p "$cubins"
share=0
for wheel in 'nvidia-cuda-nvrtc-cu12==12.8.*' 'nvidia-cuda-nvrtc-cu12==12.9.*' 'nvidia-cuda-nvrtc==13.0.*'; do
  library=$(from_wheel "$wheel")
  TURNOUT_NVRTC=$library "$program" --share $((share++)) "$shares" "$cubins"
done
python "$(dirname "$0")/check_machine_code.py" "$(from_wheel 'nvidia-cuda-nvdisasm==13.3.*' nvdisasm)" "$cubins"

library=$(from_wheel 'nvidia-cuda-nvrtc-cu12==12.6.*')
if message=$(TURNOUT_NVRTC=$library "$program" 2>&1); then
  echo "NVRTC 12.6 was not refused" >&2
  exit 1
fi
grep 'NVRTC 12.6 .* too old.* 12.8 or newer' <<<"$message"
