#!/usr/bin/env bash
# Installs what is missing, builds, and trains in 3D on 8 ranks on generated data. Arguments go to vit_train.
set -euo pipefail
cd "$(dirname "$0")/.."

# A first build on a machine with GPUs compiles for those alone.
if nvidia-smi --list-gpus >/dev/null 2>&1; then export CUDAARCHS=${CUDAARCHS:-native}; fi
scripts/build.sh --target vit_train
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 # containers often have no other user
mpirun --oversubscribe -np 8 build/vit_train --config configs/3d.yaml --set data.source=generated \
  --set train.epochs=1 --set "output.dir=runs/quickstart-$(date +%Y%m%d-%H%M%S)" "$@"
