#!/usr/bin/env bash
# Checks that the last commit, installed away from the checkout, runs the README's main job for a few steps.
#   scripts/dev/check_install.sh CIFAR10_FOLDER     as root, on Debian or Ubuntu
# It clones this repository into TMPDIR and builds it, and deletes the clone once it has installed from it. It then
# tries `cmake --install`'s files, and the package, which it installs with apt and removes again.
set -euo pipefail

if [[ ! -d ${1:-} || $EUID != 0 ]]; then
  sed -n 's/^# //p' "$0" >&2
  exit 2
fi
if dpkg-query --status vit-train &>/dev/null; then
  echo "error: vit-train is installed, and this check would remove it" >&2
  exit 2
fi
data=$(realpath "$1")
repository=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
trap 'dpkg --purge vit-train &>/dev/null; rm -rf "$work"' EXIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

git clone --quiet "file://$repository" "$work/clone"
"$work/clone/scripts/build.sh" --target vit_train
cmake --install "$work/clone/build" --prefix "$work/prefix" >/dev/null
cpack --config "$work/clone/build/CPackConfig.cmake" -B "$work"
rm -rf "$work/clone"

main_job() { # a name, and the prefix that it was installed under
  mkdir -p "$work/$1/data"
  cd "$work/$1"
  ln -s "$data" data/cifar-10-batches-bin
  mpirun --oversubscribe -np 8 "$2/bin/vit_train" --config "$2/share/vit_train/configs/3d.yaml" \
    --set train.max_steps=3 --set data.max_test_images=200
  "$2/bin/vit_train" report runs/3d
  [[ -s runs/3d/model/model.safetensors && -s report.html ]]
  echo "ok: $1"
}

main_job from_clone "$work/prefix"
apt-get install --yes --no-install-recommends "$work"/vit-train_*.deb
main_job from_package /usr
cmp "$work"/from_{clone,package}/runs/3d/model/model.safetensors
echo "ok: both trained the same model"
