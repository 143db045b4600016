#!/usr/bin/env bash
# Usage: create.sh [--dry-run]
# Requests a slice of TPU_TYPE (such as v5e-64), and waits until it is ready.
# TPU_SPOT=1 asks for spot capacity, and TPU_SLICES=N for several slices.

# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"
parse 0 0 "$@"

plan_request
create_slice
while state=$(slice_state) && ! $dry_run; do
  say "$TPU_NAME is $state"
  case $state in
    ACTIVE) break ;;
    FAILED | SUSPENDING | SUSPENDED | DELETING)
      explain_state
      die "$TPU_NAME will not start: run delete.sh before trying again"
      ;;
    ABSENT) die "$TPU_NAME was deleted" ;;
  esac
  pause
done
