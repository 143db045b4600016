#!/usr/bin/env bash
# Usage: relaunch.sh [--dry-run] CONFIG [key=value ...]
# Sees a run through: creates the slice, installs and launches, and again after each preemption.
# Exits 0 when the run has finished and 1 when it has failed. Either way the slice is kept.

# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"
parse 1 $# "$@"

patience=5
launched=false # until it is true, an exit status on the workers is some earlier run's
setbacks=0     # failed attempts and restarts since the last preemption
failed_polls=0 # polls in a row that found the run failed on a healthy slice

give_up() { die "$1. Run delete.sh: a slice is billed until it is deleted"; }

setback() {
  say "$1"
  ((++setbacks < patience)) || give_up "giving up after $patience setbacks"
}

tend_run() {
  local runs failed_before=$failed_polls
  failed_polls=0
  runs=$(run_states) || { say "could not reach every worker" && return; }
  runs=$(sort -u <<<"$runs" | paste -sd , -)
  say "workers: $runs"
  if $launched; then
    case $runs in
      'exited 0') say "The run has finished. delete.sh deletes $TPU_NAME." && exit ;;
      *'exited 143'* | *idle*) ;; # a worker was told to stop, or rebooted
      *'exited '[1-9]*)
        # A preempted worker's peers can crash before the slice's state says why.
        failed_polls=$((failed_before + 1))
        ((failed_polls == patience)) || return 0
        on_workers "$(worker_command recent)" >&2 || true
        give_up "the run failed ($runs)"
        ;;
    esac
  fi
  [[ $runs != *running* ]] || return 0
  if $launched; then setback "the run was interrupted"; fi
  launched=false
  if install_parcel && start_run; then launched=true; else setback "could not launch"; fi
}

check_config "${arguments[0]}"
plan_request
pack # once, so that later edits to the checkout do not change a run halfway

if $dry_run; then
  echo "# at each poll" && slice_state >/dev/null
  echo "# if the slice is SUSPENDED or FAILED" && delete_slice
  echo "# if it is absent" && create_slice
  echo "# if it is ACTIVE" && run_states
  echo "# if the run has not started, or was interrupted" && install_parcel && start_run
  exit
fi

while true; do
  state=$(slice_state)
  [[ $state == ACTIVE ]] || { say "$TPU_NAME is $state" && failed_polls=0; }
  case $state in
    ACTIVE) tend_run ;;
    ABSENT) if create_slice; then launched=false; else setback "could not request it"; fi ;;
    SUSPENDED)
      setbacks=0
      delete_slice || say "could not delete it"
      ;;
    FAILED)
      explain_state
      setback "the request failed"
      delete_slice || say "could not delete it"
      ;;
  esac # any other state passes by itself
  touch -c "${parcel[@]}" # systems clear temporary files that lie unused for days
  pause
done
