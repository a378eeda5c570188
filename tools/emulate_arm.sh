#!/usr/bin/env bash
# Runs try_machine.py as a user on ARM would: with an aarch64 Python and PyPI's aarch64 PyTorch, under qemu.
# It needs micromamba, and Debian's qemu-user and g++-aarch64-linux-gnu. The first run puts 5 GB in build/arm.
set -euo pipefail
cd "$(dirname "$0")/.."
pip=("${1:-python3}" -m pip --disable-pip-version-check)
place=$PWD/build/arm

for program in micromamba qemu-aarch64 aarch64-linux-gnu-g++; do
  command -v "$program" >/dev/null || { echo "This needs $program." >&2; exit 1; }
done

if [ ! -e "$place/installed" ]; then
  rm -rf "$place"
  micromamba create --yes --quiet --no-pyc --prefix "$place/python" --platform linux-aarch64 \
    --channel conda-forge python=3.11
  # pip takes only the platforms that are named, and the wheels ask for many versions of glibc.
  "${pip[@]}" install --no-compile --target "$place/packages" --python-version 3.11 --only-binary :all: \
    --platform=manylinux{2014,_2_{17..36}}_aarch64 "torch>=2.11,<2.15" numpy
  touch "$place/installed"
fi

# qemu looks for each file under this root first. PyTorch crashes if it reads of an x86 processor,
# so the root describes the Neoverse N1 that is emulated.
root=$place/root
mkdir -p "$root/proc"
ln -sfn /usr/aarch64-linux-gnu/lib "$root/lib"
for ((core = 0; core < $(nproc --all); core++)); do
  registers=$root/sys/devices/system/cpu/cpu$core/regs/identification
  mkdir -p "$registers"
  echo 0x00000000413fd0c1 >"$registers/midr_el1"
  printf '%s\t: %s\n' processor $core Features "fp asimd asimddp" "CPU implementer" 0x41 \
    "CPU architecture" 8 "CPU variant" 0x3 "CPU part" 0xd0c "CPU revision" 1
  echo
done >"$root/proc/cpuinfo"

# The cross compiler runs natively, which saves much time.
CXX=aarch64-linux-gnu-g++ PYTHONPATH=$PWD:$place/packages FUSELINE_CACHE_DIR=$place/cache OMP_WAIT_POLICY=PASSIVE \
  qemu-aarch64 -cpu neoverse-n1 -L "$root" "$place/python/bin/python" tools/try_machine.py
