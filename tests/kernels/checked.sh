#!/usr/bin/env bash
# Run the kernel tests on a build that CI doesn't make. Further arguments go to pytest.
#
#   checked.sh asan      under AddressSanitizer
#   checked.sh avx512    the AVX-512 sets on any x86-64, with SIMDe (libsimde-dev) in place of the instructions
#   checked.sh avxvnni   the AVX-VNNI set on a processor with AVX-512 VNNI, in whose encoding it is built
#   checked.sh arm       the NEON sets under qemu-aarch64. ARM_PYTHON is the prefix of an aarch64 Python that has
#                        numpy, torch and pytest. ARM_CPU=max adds i8mm
set -euo pipefail

mode=$1
shift
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r "$root/tprank" "$root"/tests/kernels/{conftest.py,test_*.py,emulated_amx.h} "$copy"
cd "$copy/tprank/kernels/csrc"

compiler=gcc python=(python)
include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
flags=(-std=gnu11 -O3 -ffp-contract=off -fwrapv -fPIC -Wno-psabi -DPy_LIMITED_API=0x030B0000)
avx2="-mavx2 -mfma -mf16c"
declare -A sets=([PORTABLE]="" [AVX2]=$avx2)
case $mode in
asan)
    flags+=(-O1 -fsanitize=address)
    sets+=([AVX512]="$avx2 -mavx512bw" [AVX512VNNI]="$avx2 -mavx512bw -mavx512vnni")
    sets+=([AVX512BF16]="$avx2 -mavx512bw -mavx512vnni -mavx512bf16")
    sed -i 's|(2 \* bytes / 64 + 1)|((bytes + 63) / 64)|; s|bytes > own->scratch_bytes|true|' pool.c # no slack
    preload="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
    python=(env "LD_PRELOAD=$preload" ASAN_OPTIONS=detect_leaks=0 python)
    ;;
avx512)
    flags+=(-O1 "-D__builtin_cpu_supports(feature)=1")
    emulated="$avx2 -include $root/tests/kernels/emulated_avx512.h"
    sets+=([AVX512]=$emulated [AVX512VNNI]=$emulated)
    sed -i 's|"+v"|"+m"|' simd.h # there is no register of that size
    sed -i 's|__asm__(DOT_INSTRUCTION.*|sums = (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);|' dot.h
    ;;
avxvnni)
    flags+=("-D__get_cpuid_count(leaf,part,a,...)=(*(a)=AVX_VNNI*(part))")
    sets+=([AVXVNNI]="$avx2 -mavx512vl -mavx512vnni")
    sets+=([AVX512]="$avx2 -mavx512bw" [AVX512VNNI]="$avx2 -mavx512bw -mavx512vnni")
    sed -i 's|%{vex%} ||' dot.h
    sed -i '/<cpuid.h>/d' module.c
    ;;
arm)
    compiler=aarch64-linux-gnu-gcc include=$(echo "$ARM_PYTHON"/include/python3*)
    sets=([PORTABLE]="" [NEON]="" [NEONDOT]="-march=armv8.2-a+dotprod" [NEONI8MM]="-march=armv8.2-a+dotprod+i8mm")
    # neoverse-n1 has the dot product, but not the bfloat16 in which some builds of torch multiply float32.
    python=(qemu-aarch64 -cpu "${ARM_CPU:-neoverse-n1}" -L /usr/aarch64-linux-gnu "$ARM_PYTHON/bin/python")
    ;;
esac
[[ $mode == arm ]] || sed -i 's|unroll 16|unroll 1|' simd.h # unrolled, these take minutes to compile

for name in "${!sets[@]}"; do
    read -ra own <<<"${sets[$name]}"
    "$compiler" "${flags[@]}" "${own[@]}" "-DSET_$name" -c set.c -o "$name.o"
done
"$compiler" "${flags[@]}" -I "$include" -shared -pthread module.c pool.c ./*.o -lm -o ../_native.abi3.so
cd "$copy"
PYTHONPATH=$root "${python[@]}" -m pytest --capture=sys "$@"
