#!/usr/bin/env bash
# Usage: install.sh [--dry-run]
# Copies this checkout, without the files that git ignores, to every worker and installs it.
# HF_TOKEN, if it is set, goes along in a private file.

# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"
parse 0 0 "$@"

pack
install_parcel
