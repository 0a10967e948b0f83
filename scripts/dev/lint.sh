#!/usr/bin/env bash
# Checks all sources, with warnings as errors. It needs clang-format 14 and clang-tidy 22.
# ANALYZER_NODES bounds how far the path-sensitive analyzer follows each function.
set -euo pipefail
cd "$(dirname "$0")/../.."

files() { git ls-files --cached --others --exclude-standard -- "$@"; }

files '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
files '*.sh' .ci/run | xargs shellcheck --external-sources
ruff check .
ruff format --check .
files '*.py' ':!tests' | xargs --no-run-if-empty mypy

cmake --preset lint --log-level=WARNING >/dev/null

# One instruction set is enough to check code that Highway compiles for each. OpenMP's header is the compiler's.
# Catch2's macros use __COUNTER__, which Clang 22 calls an extension. Clang finds a deprecated call within GCC 12's
# std::stable_sort, so deprecations are left to the compiler, for which they are errors in CI.
flags=(-Wno-unknown-warning-option -Wno-c2y-extensions -Wno-deprecated-declarations -DHWY_COMPILE_ONLY_STATIC
  "-idirafter$(c++ -print-file-name=include)" -Xclang -analyzer-config -Xclang "max-nodes=${ANALYZER_NODES:-225000}")
files '*.cpp' '*.cu' ':!kernels/cuda/cutlass' | xargs --max-args=1 --max-procs="$(nproc)" clang-tidy-22 -p build/lint --quiet \
  "${flags[@]/#/--extra-arg=}" 2>&1 | { grep -v ' generated\.$' || true; }

# The emulator compiles the other kernels as C++, but CUTLASS's headers can be read only as CUDA.
cutlass=$(sed -n 's/^CUTLASS_INCLUDE_DIR:PATH=//p' build/lint/CMakeCache.txt)
if [[ -d $cutlass ]]; then
  cuda=$(dirname "$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' build/lint/CMakeCache.txt)")/..
  clang-tidy-22 --quiet kernels/cuda/cutlass/*.cu -- -std=c++20 -I. -DVIT_CUTLASS -isystem "$cutlass" --cuda-host-only \
    --cuda-path="$cuda" -isystem "$cuda/include/cccl" -Wno-unknown-cuda-version "${flags[@]}"
fi
echo "lint: clean"
