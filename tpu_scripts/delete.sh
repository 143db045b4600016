#!/usr/bin/env bash
# Usage: delete.sh [--dry-run]
# Deletes the slice, its disks and its request, without asking.
# End relaunch.sh first, or it will create the slice again.

# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"
parse 0 0 "$@"

delete_slice
