#!/usr/bin/env bash
# Tries the batch scripts on a real SLURM from Debian's packages, which it starts and stops. It needs root and a build.
# The daemons get a network of their own with only loopback, and a process tree that ends with this script.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ ${1:-} != inside ]]; then
  scripts/apt_install.sh slurmctld slurmd slurm-client munge iproute2
  exec unshare --net --uts --pid --mount-proc --kill-child scripts/slurm/trial.sh inside
fi

work=$(mktemp -d)
export SLURM_CONF=$work/slurm.conf OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMP_NUM_THREADS=1
export OMPI_MCA_oob_tcp_if_include=lo
export OMPI_MCA_mpi_yield_when_idle=1 # the nodes claim more CPUs than the machine may have

fail() {
  echo "FAILED: $1; the logs are in $work" >&2
  exit 1
}

await() { # what, and a command that succeeds once it has happened
  local what=$1 end=$((SECONDS + 180))
  shift
  until "$@" &>/dev/null; do
    ((SECONDS < end)) || fail "waited in vain for $what"
    [[ -z ${job:-} ]] || ! job_is FAILED || "$@" &>/dev/null || fail "job $job failed"
    sleep 0.2
  done
}

nodes_are_idle() { [[ $(sinfo --noheader --format=%T) == idle ]]; }
job_is() { scontrol show job "$job" | grep -q "JobState=$1"; }
last_step() { grep -o '"event":"step","step":[0-9]*' "$run/metrics.jsonl" | tail -1 | grep -o '[0-9]*$'; }

start_slurm() {
  hostname localhost
  ip link set lo up
  ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, getaddrinfo finds no IPv4
  chmod 755 "$work"
  mungekey --create --keyfile="$work/munge.key"
  munged --foreground --force --socket="$work/munge" --key-file="$work/munge.key" --pid-file="$work/munge.pid" \
    --seed-file="$work/munge.seed" &>"$work/munge.log" &
  cat >"$SLURM_CONF" <<END
ClusterName=trial
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$work/munge,cred_expire=10
StateSaveLocation=$work/state
SlurmctldPidFile=$work/slurmctld.pid
SlurmdSpoolDir=$work/spool
SlurmdPidFile=$work/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MailProg=/bin/true
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=65536 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
END
  # Any device files will do for SLURM to schedule GPUs. Those jobs still compute on the CPU.
  printf 'Name=gpu File=/dev/%s\n' null zero full urandom >"$work/gres.conf"
  await munge test -S "$work/munge"
  slurmctld -D &>"$work/slurmctld.log" &
  slurmd -D &>"$work/slurmd.log" &
  await "the node" nodes_are_idle
}

submit() { # a name, a batch script, and sbatch's options; the job would run for hours
  run=$work/$1
  local script=scripts/slurm/$2.sh
  shift 2
  cat >"$run.yaml" <<END
data: {source: generated}
model: {patch_size: 8, hidden_size: 32, num_attention_heads: 2, num_hidden_layers: 2, intermediate_size: 64}
parallel: {tp_mode: 2d, tp_size: 4}
output: {dir: $run}
checkpoint: {keep: ${keep:-2}}
train:
  epochs: 100000
END
  job=$(sbatch --parsable --nodes=1 --ntasks-per-node=4 --output="$run.log" "$@" "$script" \
    --config "$run.yaml" --set device=cpu)
  await "a step of $run" last_step
}

finish_after_requeue() {
  await "$run to be requeued" job_is PENDING
  local stopped
  stopped=$(last_step)
  echo "  max_steps: $((stopped + 10))" >>"$run.yaml" # SLURM holds a requeued job back for cred_expire seconds
  await "$run to finish" job_is COMPLETED
  grep -q "stopped on USR1 after step $stopped," "$run.log" || fail "$run did not save when it was signalled"
  grep -q "resume   after step $stopped," "$run.log" || fail "$run did not continue where it stopped"
  grep -o '"event":"step","step":[0-9]*' "$run/metrics.jsonl" | cut -d: -f3 | cmp -s - <(seq $((stopped + 10))) ||
    fail "$run does not have each step once"
  [[ -s $run/model/model.safetensors ]] || fail "$run left no model"
  echo "ok: ${run##*/} was signalled after step $stopped, requeued, and finished"
}

start_slurm

submit time_limit cpu_one_node --time=2 --signal=B:USR1@100
finish_after_requeue

for script in cpu_many_nodes gpu_one_node gpu_many_nodes; do
  submit "$script" "$script"
  scancel --batch --signal=USR1 "$job"
  finish_after_requeue
done

for launcher in mpirun srun; do
  VIT_LAUNCHER=$launcher submit "cancel_$launcher" cpu_one_node
  scancel "$job"
  await "$run to end" job_is CANCELLED
  [[ -d $run/checkpoints/step-$(printf %08d "$(last_step)") ]] || fail "$run did not save its last step"
  echo "ok: cancel_$launcher saved step $(last_step), and was not requeued"
done

for launcher in mpirun srun; do
  keep=0 VIT_LAUNCHER=$launcher submit "unsaved_$launcher" cpu_one_node
  scancel --batch --signal=USR1 "$job"
  await "$run to end" job_is '\(FAILED\|CANCELLED\)'
  grep -q "not requeueing job $job" "$run.log" || fail "$run did not say why it ended"
  echo "ok: unsaved_$launcher had nothing saved, and was not requeued"
done

status=0
srun --mpi=none --ntasks=4 "${VIT_TRAIN:-build/vit_train}" --set data.source=generated \
  --set "output.dir=$work/stray" 2>"$work/stray.log" || status=$?
[[ $status == 2 && $(grep -c 'SLURM counts 4 tasks, but MPI counts 1' "$work/stray.log") == 1 && ! -e $work/stray ]] ||
  fail "four tasks that MPI had not joined were not refused, once"
echo "ok: four tasks that MPI had not joined were refused"

scontrol shutdown
kill "$(<"$work/munge.pid")"
wait
rm -rf "$work"
