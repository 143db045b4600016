#!/usr/bin/env bash
# Usage: logs.sh [--dry-run] [WORKER [SLICE]]
# Prints the end of the workers' logs, and follows them until the run ends.
# The default is all workers, since any of them may be the process that prints progress.

# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"
parse 0 2 "$@"

connect ssh "$TPU_NAME" "--node=${arguments[1]:-all}" "--worker=${arguments[0]:-all}" \
  "--command=$(worker_command follow)"
