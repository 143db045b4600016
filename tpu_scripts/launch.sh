#!/usr/bin/env bash
# Usage: launch.sh [--dry-run] CONFIG [key=value ...]
# Starts training on every worker, and returns. CONFIG is relative to the checkout.

# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"
parse 1 $# "$@"

check_config "${arguments[0]}"
# Each worker refuses for itself too, but by then the idle ones would have started.
runs=$(run_states) || die "could not reach every worker of $TPU_NAME"
[[ $runs != *running* ]] || die "training is already running on $TPU_NAME: stop.sh ends it"
start_run
