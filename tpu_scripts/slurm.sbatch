#!/usr/bin/env bash
# Usage: sbatch [SBATCH OPTIONS] tpu_scripts/slurm.sbatch CONFIG [key=value ...]
# Trains with one task for each GPU. Before the time limit it saves, and queues itself again.
# `bash tpu_scripts/slurm.sbatch --dry-run CONFIG ...` prints the command and runs nothing.

#SBATCH --job-name=jaxdistill
#SBATCH --nodes=2
# Keep the next two equal. JAX picks a task's GPU by its rank on the node, so each task must see
# them all, which --gpus-per-task would prevent.
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
# The tasks get this signal, and this script does not. It must leave time to write a checkpoint.
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --output=jaxdistill-%j.log
#SBATCH --open-mode=append

set -euo pipefail

usage() { sed -n '2,4s/^# //p' "$0"; }

dry_run=false
# Under KillOnBadExit=1, the first task to exit with 143 would get the others killed mid-upload.
train=(srun --kill-on-bad-exit=0 python -m jaxdistill.train)
for word; do
  case $word in
    -h | --help) usage && exit ;;
    --dry-run) dry_run=true ;;
    *) train+=("$word") ;;
  esac
done
(($#)) || { usage >&2 && exit 1; }
if $dry_run; then printf '%q ' "${train[@]}" && echo && exit; fi

export PYTHONUNBUFFERED=1
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # some versions of srun do not inherit it
status=0
"${train[@]}" || status=$?
# 143 is a run that saved on SIGTERM. scancel ends this script too, so it is not undone here.
if ((status == 143)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
