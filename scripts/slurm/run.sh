#!/usr/bin/env bash
# What the batch scripts share: run.sh mpirun|srun ARGUMENT... trains, and requeues the job when USR1 has stopped it.
set -uo pipefail

launcher=$1
shift
case $launcher in
  mpirun) launch=(mpirun -np "$SLURM_NTASKS" --bind-to none) ;;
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

"${launch[@]}" "${VIT_TRAIN:-build/vit_train}" "$@" &
pid=$!
while kill -0 "$pid" 2>/dev/null; do wait "$pid"; done # a trap ends a wait early
wait "$pid"
status=$?

# TERM is a cancellation, or a pre-emption that SLURM requeues itself. After USR1, a status above 128 means that it came
# before the ranks had started, or that srun killed the last of them as they left.
if [[ $signal != TERM ]] && { ((status == 3)) || [[ $signal == USR1 && $status -gt 128 ]]; }; then
  echo "requeueing job $SLURM_JOB_ID"
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
