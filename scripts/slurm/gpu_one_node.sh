#!/usr/bin/env bash
# A rank for each of a node's eight GPUs. Submit it from the project's root; options before its name override those below.
#   sbatch scripts/slurm/gpu_one_node.sh --config configs/2d.yaml
#SBATCH --job-name=vit_train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --gpu-bind=none
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

exec scripts/slurm/run.sh "${VIT_LAUNCHER:-mpirun}" --set device=cuda "$@"
