#!/usr/bin/env bash
# Fuzzes one parser with libFuzzer, ASan and UBSan. It needs Clang and its runtime libraries.
#   scripts/dev/fuzz.sh TARGET [SECONDS] [LIBFUZZER_FLAG...]
# TARGET names a file in tests/fuzz, and SECONDS is 600 by default.
# The corpus grows in build-fuzz/corpus/TARGET. An input that fails is saved in build-fuzz/findings, and
# `build-fuzz/fuzz_TARGET FILE` runs it again.
set -euo pipefail
cd "$(dirname "$0")/../.."

target=${1:-}
if [[ ! -f tests/fuzz/$target.cpp ]]; then
  sed -n 's/^# //p' scripts/dev/fuzz.sh >&2
  exit 2
fi

cmake -B build-fuzz -G Ninja --log-level=WARNING -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ \
  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-g1 -O1 -D_GLIBCXX_ASSERTIONS' -DVIT_SANITIZE=ON -DVIT_FUZZ=ON
cmake --build build-fuzz --target "fuzz_$target"

export VIT_FUZZ_CORPUS=build-fuzz/corpus/$target
mkdir -p "$VIT_FUZZ_CORPUS" build-fuzz/findings
# Targets write each input to a file, which is several times faster in memory.
TMPDIR=$(mktemp -d -p /dev/shm)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT
"build-fuzz/fuzz_$target" -max_total_time="${2:-600}" -timeout=20 -rss_limit_mb=2048 -print_final_stats=1 \
  -artifact_prefix="build-fuzz/findings/$target-" "${@:3}" "$VIT_FUZZ_CORPUS"
