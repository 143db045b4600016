#!/usr/bin/env bash
# Usage: worker.sh [--dry-run] install | start CONFIG [key=value ...] | stop | state | recent | follow
# The part that runs on a worker. install.sh copies it there, and the other scripts call it.

set -euo pipefail
cd "$(dirname "$0")"
here=$PWD

die() { echo "error: $HOSTNAME: $*" >&2 && exit 1; }

# A lock tells whether the run lives: unlike a process id, it cannot outlast a reboot.
is_running() { ! flock --shared --nonblock lock true; }
take_lock() {
  exec 9>lock
  flock --wait 0.2 9 || die "training is already running"
}

show_log() {
  [[ -f train.log ]] || die "nothing has been launched"
  tail -n 40 "$@" train.log | sed --unbuffered "s/^/[$HOSTNAME] /"
}

do_install() {
  local python_version
  ! is_running || die "training is already running"
  mkdir -p code
  tar -xzf code.tar.gz -C code # over the old copy, which may hold a run's output
  # The image's own Python is too old, so uv fetches one.
  PATH=$here/uv/bin:$PATH
  command -v uv >/dev/null || python3 -m pip install --quiet --target uv uv
  python_version=$(<code/.python-version)
  if [[ $(venv/bin/python --version 2>/dev/null) != "Python $python_version."* ]]; then
    rm -rf venv
    uv venv --quiet --python "$python_version" venv
  fi
  uv pip install --quiet --python venv/bin/python --editable './code[tpu]'
}

do_start() {
  [[ -x venv/bin/python ]] || die "run install.sh first"
  take_lock
  rm -f status pid
  setsid bash worker.sh supervise "$@" </dev/null >>train.log 2>&1 &
}

# Holds the lock that it inherits until the exit status is written.
do_supervise() {
  local status=0
  [[ ! -f token ]] || export HF_TOKEN_PATH=$here/token
  echo "started at $(date)"
  (cd code && PYTHONUNBUFFERED=1 exec ../venv/bin/python -m jaxdistill.train "$@" 9>&-) &
  trap '' TERM # a shutdown signals every process, and the run needs time to save
  echo $! >pid
  wait $! || status=$?
  echo "exited with status $status"
  echo "exited $status" >status
}

do_stop() { if is_running; then kill -TERM "$(<pid)"; fi; }
do_recent() { show_log; }
do_follow() { if is_running; then show_log --follow "--pid=$(<pid)"; else show_log; fi; }

do_state() {
  local state=idle
  if is_running; then state=running; elif [[ -s status ]]; then state=$(<status); fi
  echo "run: $state"
}

# Exits inside the `case`, since install.sh may replace this file while bash is reading it.
case ${1:---help} in
  -h | --help) sed -n '2,3s/^# //p' worker.sh && exit ;;
  --dry-run) declare -f "do_${2:-}" && exit ;;
  *) "do_$1" "${@:2}"; exit ;;
esac
