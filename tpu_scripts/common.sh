# shellcheck shell=bash
# What the scripts share. It must work in macOS's bash 3.2.
# Functions chain their steps with &&, since `set -e` is off wherever a caller tests the result.

set -euo pipefail
exec 3>&1 # a dry run prints here, so that it shows the commands inside $(...) too

checkout=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
remote=.jaxdistill # in each worker's home
everywhere=(--node=all --worker=all)
dry_run=false
arguments=()

say() { printf '%s %s\n' "$(date +%T)" "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2 && exit 1; }
pause() { sleep "${TPU_POLL_SECONDS:-60}"; }

# The calling script's opening comment is its help.
usage() {
  sed -n '2,/^$/s/^# \{0,1\}//p' "$0"
  cat <<'END'

  --dry-run   print the commands and run nothing
  --help      print this

TPU_NAME, TPU_ZONE and TPU_PROJECT name the slice. tpu_scripts/README.md has every setting.
END
}

require() {
  local name
  for name; do [[ -n ${!name:-} ]] || die "set $name (see tpu_scripts/README.md)"; done
}

# parse LEAST MOST "$@" takes the options, and leaves the rest in `arguments`.
parse() {
  local least=$1 most=$2 word
  for word in "${@:3}"; do
    case $word in
      --dry-run) dry_run=true ;;
      -h | --help) usage && exit ;;
      -*) die "unknown option $word (see --help)" ;;
      *) arguments+=("$word") ;;
    esac
  done
  ((least <= ${#arguments[@]} && ${#arguments[@]} <= most)) || die "$(usage | grep '^Usage')"
  require TPU_NAME TPU_ZONE TPU_PROJECT
  $dry_run || command -v gcloud >/dev/null || die "gcloud is not on PATH"
}

# Joins words so that a shell splits them back. Bash 3.2's `printf %q` leaves ~ to expand.
quote() {
  local word line='' plain='^[A-Za-z0-9_./:=,@+-]+$' tick="'" escaped="'\"'\"'"
  for word; do
    [[ $word =~ $plain ]] || word=$tick${word//$tick/$escaped}$tick
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

tpu() {
  set -- gcloud compute tpus queued-resources "$@" \
    "--zone=$TPU_ZONE" "--project=$TPU_PROJECT" --quiet
  if $dry_run; then quote "$@" >&3; else "$@" </dev/null 3>&-; fi
}

# connect ssh|scp ARGUMENTS. Without the timeouts, a call to a preempted worker can hang.
connect() {
  tpu "$@" "--$1-flag=-oConnectTimeout=20" "--$1-flag=-oServerAliveInterval=30" \
    ${TPU_SSH_FLAG:+"$TPU_SSH_FLAG"}
}

on_workers() { connect ssh "$TPU_NAME" "${everywhere[@]}" "--command=$1"; }
worker_command() { quote bash "$remote/worker.sh" "$@"; }

# Prints the request's state. ABSENT comes only from a list that was fetched and lacks the name.
slice_state() {
  local listed
  if listed=$(tpu list '--format=value(name.basename(),state.state)'); then
    awk -v name="$TPU_NAME" '$1 == name "" { state = $2 ? $2 : "UNKNOWN" }
      END { print state ? state : "ABSENT" }' <<<"$listed"
  else
    echo UNKNOWN
  fi
}

explain_state() { tpu describe "$TPU_NAME" '--format=yaml(state)' >&2 || true; }

# Prints `running`, `idle` or `exited STATUS` for each worker, or fails.
run_states() {
  local answer
  answer=$(on_workers "$(worker_command state) 2>/dev/null || echo run: idle" 2>&1) &&
    { $dry_run || grep '^run: ' <<<"$answer" | cut -c 6-; } && return
  printf '%s\n' "$answer" >&2
  return 1
}

# Sets `request` to the flags of `create`.
plan_request() {
  require TPU_TYPE
  local runtime=${TPU_RUNTIME:-} slices=${TPU_SLICES:-1} more
  [[ -n $runtime ]] || case $TPU_TYPE in
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v5e-* | v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v[234]-*) runtime=tpu-ubuntu2204-base ;;
    *) die "no runtime version is known for TPU_TYPE=$TPU_TYPE: set TPU_RUNTIME" ;;
  esac
  request=("--accelerator-type=${TPU_TYPE/#v5e-/v5litepod-}" "--runtime-version=$runtime")
  case $slices in
    1) request+=("--node-id=$TPU_NAME") ;;
    0* | *[!0-9]*) die "TPU_SLICES must be a positive number, not $slices" ;;
    *) request+=("--node-count=$slices" "--node-prefix=$TPU_NAME") ;;
  esac
  case ${TPU_SPOT:-0} in
    0) ;;
    1) request+=(--spot) ;;
    *) die "TPU_SPOT must be 0 or 1, not $TPU_SPOT" ;;
  esac
  read -ra more <<<"${TPU_CREATE_FLAGS:-}"
  request+=(${more[@]+"${more[@]}"})
}

create_slice() { tpu create "$TPU_NAME" "${request[@]}"; }
delete_slice() { tpu delete "$TPU_NAME" --force; }

checkout_files() { git -C "$checkout" ls-files --cached --others --exclude-standard "$@"; }

check_config() {
  [[ $1 != /* && -f $checkout/$1 && -n $(checkout_files -- "$1") ]] ||
    die "$1 will not reach the workers: name a file, relative to $checkout, that git does not ignore"
}

# Sets `parcel` to the files that each worker gets.
pack() {
  local file
  staging=${TMPDIR:-/tmp}/jaxdistill.XXXXXX
  if $dry_run; then
    echo "# packs the checkout, and HF_TOKEN if it is set, into $staging"
  else
    staging=$(mktemp -d "$staging")
    trap 'rm -rf "$staging"' EXIT
    cp "$checkout/tpu_scripts/worker.sh" "$staging"
    checkout_files -z | while IFS= read -rd '' file; do
      if [[ -e $checkout/$file ]]; then printf '%s\0' "$file"; fi # git lists deleted files too
    done | (cd "$checkout" && COPYFILE_DISABLE=1 tar -czf - --null -T -) >"$staging/code.tar.gz"
    # The shell never expands the token, so `bash -x` does not show it either.
    (umask 077 && printenv HF_TOKEN >"$staging/token") || true
  fi
  parcel=("$staging/worker.sh" "$staging/code.tar.gz" ${HF_TOKEN:+"$staging/token"})
}

install_parcel() {
  on_workers "mkdir -p $remote && chmod 700 $remote" &&
    connect scp "${parcel[@]}" "$TPU_NAME:$remote/" "${everywhere[@]}" &&
    on_workers "$(worker_command install)"
}

# ssh passes no environment, so the variables that are set here go on the command line.
start_run() {
  local name environment=(env)
  for name in JAX_COORDINATOR_PORT LIBTPU_INIT_ARGS TPU_HF_HUB_CACHE; do
    [[ -z ${!name:-} ]] || environment+=("${name#TPU_}=${!name}")
  done
  on_workers "$(quote "${environment[@]}") $(worker_command start "${arguments[@]}")"
}
