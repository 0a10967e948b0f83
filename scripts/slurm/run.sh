#!/usr/bin/env bash
# What the batch scripts share: run.sh mpirun|srun ARGUMENT... trains, and requeues the job when USR1 has stopped it
# with new steps saved. Without those, every later launch would end in the same way.
set -uo pipefail

launcher=$1
shift
case $launcher in
  mpirun)
    # --ntasks-per-node does not always set SLURM_NTASKS. Without a count, mpirun fills the allocation.
    ranks=${SLURM_NTASKS:-$((${SLURM_NTASKS_PER_NODE:-0} * ${SLURM_JOB_NUM_NODES:-1}))}
    launch=(mpirun --bind-to none)
    ((ranks == 0)) || launch+=(-np "$ranks")
    ;;
  srun)
    launch=(srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")
    # A rank picks its GPU by its place on the node, so it has to see them all.
    [[ -z ${SLURM_GPUS_ON_NODE:-} ]] || launch+=(--gpu-bind=none)
    ;;
  *)
    echo "error: the launcher is $launcher; use mpirun or srun" >&2
    exit 2
    ;;
esac

# Both launchers pass USR1 on to the ranks. They answer TERM by killing them, so that one is passed on as USR1.
pid='' signal=''
trap 'signal=${signal:-USR1}; kill -USR1 "$pid" 2>/dev/null' USR1
trap 'signal=TERM; kill -USR1 "$pid" 2>/dev/null' TERM

# A run that stops with new steps saved creates this file. Rank 0 is on this node.
signs=$(mktemp -d) || exit 1
trap 'rm -rf "$signs"' EXIT
export VIT_TRAIN_SAVED_FILE=$signs/saved

"${launch[@]}" "${VIT_TRAIN:-build/vit_train}" "$@" &
pid=$!
while kill -0 "$pid" 2>/dev/null; do wait "$pid"; done # a trap ends a wait early
wait "$pid"
status=$?

# TERM is a cancellation, or a pre-emption that SLURM requeues itself.
if [[ $signal != TERM && -e $VIT_TRAIN_SAVED_FILE ]]; then
  echo "requeueing job $SLURM_JOB_ID"
  scontrol requeue "$SLURM_JOB_ID"
elif [[ $signal == USR1 && $status != 0 ]]; then
  echo "not requeueing job $SLURM_JOB_ID, because it has saved no new step" >&2
fi
exit "$status"
