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
# Catch2's macros use __COUNTER__, which Clang 22 calls an extension.
flags=(-Wno-unknown-warning-option -Wno-c2y-extensions -DHWY_COMPILE_ONLY_STATIC "-idirafter$(c++ -print-file-name=include)"
  -Xclang -analyzer-config -Xclang "max-nodes=${ANALYZER_NODES:-225000}")
files '*.cpp' '*.cu' | xargs --max-args=1 --max-procs="$(nproc)" clang-tidy-22 -p build/lint --quiet \
  "${flags[@]/#/--extra-arg=}" 2>&1 | { grep -v ' generated\.$' || true; }
echo "lint: clean"
