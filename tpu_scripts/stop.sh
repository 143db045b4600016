#!/usr/bin/env bash
# Usage: stop.sh [--dry-run]
# Asks the run to save and exit. End relaunch.sh first, or it will start the run again.

# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"
parse 0 0 "$@"

on_workers "$(worker_command stop)"
