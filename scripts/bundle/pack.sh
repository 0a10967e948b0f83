#!/usr/bin/env bash
# Packs the built programs, Open MPI and the CPU's libraries, for a GPU machine that has no network.
#   scripts/bundle/pack.sh [BUILD_FOLDER]     writes BUILD_FOLDER/vit_train_bundle.tar.gz
# There: tar -xf vit_train_bundle.tar.gz && python3 vit_train_bundle/check_gpu.py
# It needs a build on Debian's or Ubuntu's Open MPI 4.
set -euo pipefail
cd "$(dirname "$0")/../.."

build=${1:-build}
if [[ ! -x $build/vit_train || ! -x $build/vit_tests ]]; then
  sed -n 's/^# //p' "$0" >&2
  echo "error: $build has no vit_train and vit_tests; run scripts/build.sh" >&2
  exit 2
fi
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
bundle=$stage/vit_train_bundle
mkdir -p "$bundle"/{bin,libexec,lib,glibc,mca/{ompi,pmix},share,recipes,tests/{cli,cuda}}

cp configs/recipes/{quick_plain,quick_stem,speedrun,speedrun_long,vit_lite_7_4}.yaml "$bundle/recipes"
cp scripts/bundle/{check_gpu,train_recipe}.py scripts/bench/{beside_pytorch,short_runs,torch_*}.py "$bundle"
cp tests/cli/harness.py "$bundle/tests/cli"
cp tests/cuda/{gpu_case,test_steps}.py "$bundle/tests/cuda"
for program in "$build/vit_train" "$build/vit_tests" "$(command -v mpirun)"; do
  strip -o "$bundle/libexec/${program##*/}" "$(realpath "$program")"
  cp scripts/bundle/start.sh "$bundle/bin/${program##*/}"
done

# One host needs none of the plugins for networks, which bring large libraries with them.
path_of() { ompi_info --path "$1" --parsable | cut -d: -f3; }
find "$(path_of pkglibdir)" -name 'mca_*.so' | grep -Ev 'ucx|uct|ofi|psm|openib|usnic|romio|_f[sb]' | xargs cp -t "$bundle/mca/ompi"
pmix=$(ldd "$bundle"/mca/ompi/mca_pmix_ext*.so | awk '/libpmix/ {print $3}' | xargs realpath)
find "${pmix%/*}/pmix" -name '*.so' -exec cp -t "$bundle/mca/pmix" {} +
cp -rL "$(path_of pkgdatadir)" "$bundle/share/openmpi"

ldd "$bundle"/libexec/* "$bundle"/mca/*/* | awk '$3 ~ /^\// {print $3}' | sort -u | xargs cp -t "$bundle/lib"
libc=$(ldd "$build/vit_train" | awk '/libc\.so/ {print $3}')
for name in libc.so.6 libm.so.6 libdl.so.2 librt.so.1 libpthread.so.0 libutil.so.1; do
  rm -f "$bundle/lib/$name"
  cp "${libc%/*}/$name" "$bundle/glibc"
done
loader=$(ldd "$build/vit_train" | awk '/ld-linux/ {print $1}')
cp "$loader" "$bundle/glibc/loader"
echo "$(getconf GNU_LIBC_VERSION | cut -d' ' -f2) $loader" >"$bundle/glibc/about"

archive=$build/vit_train_bundle.tar.gz
tar -C "$stage" -czf "$archive" vit_train_bundle
bytes=$(stat --format=%s "$archive")
echo "$archive: $((bytes >> 20)) MiB"
((bytes < 64 << 20)) || { echo "error: that is over 64 MiB" >&2 && exit 1; }
