"""Runs the scripts against a stand-in for gcloud, whose two workers are local folders."""

import fcntl
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "tpu_scripts"
TOKEN = "hf_not_a_real_token"
AWKWARD = [
    """data.system_prompt='a b; $(touch x) "q"'""",
    "a=`id` \\ \\' & | * $HOME !",
    "b=two  spaces\nand a line\n",
    "~/é",
    "",
]

pytestmark = pytest.mark.skipif(
    not (shutil.which("flock") and shutil.which("setsid")), reason="the workers need Linux"
)

# `next FILE` takes a file's lines in turn, and then repeats the last.
PRELUDE = """#!/bin/bash
next() { head -n 1 "$1"; sed -i '1{$!d}' "$1"; }
"""
STAND_INS = {
    "gcloud": r"""
printf '%s\0' "$@" $'\1' >>"$CLOUD/calls"
# Waits for the run's end first, so that no test depends on how fast it starts.
lose() {
  for lock in "$CLOUD"/worker?/.jaxdistill/lock; do [[ ! -f $lock ]] || flock -s "$lock" true; done
  rm -rf "$@"
}
case $4 in
  list)
    state=$(next "$CLOUD/states")
    echo "$state" >"$CLOUD/state"
    [[ $state != OFFLINE ]] || exit 1
    printf 'pod-2\tSUSPENDED\n'
    [[ $state == ABSENT ]] || printf 'pod\t%s\n' "${state%%:*}" ;;
  create) [[ ! -f $CLOUD/no-quota ]] || exit 1; lose "$CLOUD"/worker?/.jaxdistill ;;
  describe) echo "the reason" ;;
  ssh | scp)
    case $(<"$CLOUD/state") in
      *:unreachable) exit 255 ;;
      *:skipped) exit 0 ;;  # as gcloud does when it cannot prepare a node
      *:rebooted) lose "$CLOUD"/worker1/.jaxdistill/status ;;
    esac
    workers='0 1' files=() status=0
    for word in "${@:5}"; do
      case $word in
        --worker=[01]) workers=${word#*=} ;;
        --command=*) command=${word#*=} ;;
        pod:*) folder=${word#*:} ;;
        /*) files+=("$word") ;;
      esac
    done
    for worker in $workers; do
      cd "$CLOUD/worker$worker"
      if [[ $4 == scp ]]; then cp "${files[@]}" "$folder"; else
        env -i "HOME=$PWD" "HOSTNAME=w$worker" "PATH=$PATH" bash -c "$command"
      fi || status=$?
    done
    exit $status ;;
esac
""",
    "uv": r"""
echo "$*" >>~/uv-calls
[[ ! -f ~/broken-install ]] || exit 1
[[ $1 == venv ]] || exit 0
mkdir venv venv/bin || exit 2  # uv does not replace an environment either
cp "$(dirname "$0")/trainer" venv/bin/python
echo "Python $4.1" >venv/version
""",
    "trainer": r"""
[[ $1 != --version ]] || exec cat "$(dirname "$0")/../version"
trap 'exit 143' TERM
printf '%s\0' "${JAX_COORDINATOR_PORT-unset}" "${LIBTPU_INIT_ARGS-unset}" \
  "${HF_HUB_CACHE-unset}" >~/environment
printf '%s\0' "$@" >~/arguments
[[ -f $3 ]] || exit 2
[[ -z $HF_TOKEN_PATH ]] || cp "$HF_TOKEN_PATH" ~/token-seen
outcome=$(next ~/outcomes)
echo "heading for $outcome"
echo "$outcome" >>~/launches
while [[ $outcome == wait && ! -f ~/release ]] && ((SECONDS < 20)); do sleep 0.02; done
exit "${outcome/wait/0}"
""",
    "srun": r"""printf '%s\0' "$@" >"$CLOUD/srun"; exit "$SRUN_STATUS" """,
    "scontrol": r"""echo "$*" """,
}


def words(text):
    return text.split("\0")[:-1]


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Cloud:
    def __init__(self, root):
        self.root = root
        self.checkout = root / "my checkout"
        self.workers = [root / "worker0", root / "worker1"]
        for directory in (*self.workers, root / "bin", root / "tmp"):
            directory.mkdir()
        for name, body in STAND_INS.items():
            (root / "bin" / name).write_text(PRELUDE + body)
            (root / "bin" / name).chmod(0o755)
        self.environment = {
            "PATH": f"{root / 'bin'}:{os.environ['PATH']}",
            "HOME": str(root),
            "TMPDIR": str(root / "tmp"),
            "CLOUD": str(root),
            "TPU_NAME": "pod",
            "TPU_ZONE": "zone",
            "TPU_PROJECT": "project",
            "TPU_TYPE": "v5e-16",
            "TPU_POLL_SECONDS": "0.01",
        }
        shutil.copytree(SCRIPTS, self.checkout / "tpu_scripts")
        for name in ("run.yaml", "ignored.yaml"):
            (self.checkout / name).touch()
        shutil.copy(SCRIPTS.parent / ".python-version", self.checkout)
        (self.checkout / ".gitignore").write_text("ignored.yaml\n")
        self.git("init")
        (root / "calls").touch()
        (root / "state").touch()
        self.set_states("ACTIVE")
        self.set_outcomes("0", "0")

    def git(self, *arguments):
        subprocess.run(
            ["git", *arguments], cwd=self.checkout, env=self.environment, capture_output=True
        ).check_returncode()

    def set_states(self, states):
        (self.root / "states").write_text("\n".join(states.split()) + "\n")

    def set_outcomes(self, *outcomes):
        for worker, each in zip(self.workers, outcomes, strict=True):
            (worker / "outcomes").write_text("\n".join(each.split()) + "\n")

    def start(self, script, *arguments, **settings):
        return subprocess.Popen(
            ["bash", self.checkout / "tpu_scripts" / script, *arguments],
            env=self.environment | settings,
            cwd=self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, script, *arguments, status=0, **settings):
        return self.finish(self.start(script, *arguments, **settings), status)

    def finish(self, process, status=0):
        try:
            output, _ = process.communicate(timeout=30)
        finally:
            process.kill()
        assert process.returncode == status, output
        return output

    def calls(self, *verbs):
        calls = map(words, (self.root / "calls").read_text().split("\1\0")[:-1])
        return [call[3:] for call in calls if not verbs or call[3] in verbs]

    def changes(self):
        return " ".join(call[0] for call in self.calls("create", "delete"))

    def read(self, name):
        paths = [worker / name for worker in self.workers]
        return [path.read_text() if path.exists() else "" for path in paths]

    def launches(self):
        return [len(text.split()) for text in self.read("launches")]

    def wait_for_exit(self):
        for worker in self.workers:
            with (worker / ".jaxdistill/lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)

    def launch(self, *outcomes):
        self.set_outcomes(*outcomes)
        self.run("install.sh")
        self.run("launch.sh", "run.yaml")
        wait_until(lambda: self.launches() == [1, 1] and all(self.read(".jaxdistill/pid")))

    def release(self):
        for worker in self.workers:
            (worker / "release").touch()


@pytest.fixture
def cloud(tmp_path):
    cloud = Cloud(tmp_path)
    yield cloud
    cloud.release()


@pytest.mark.parametrize("script", ["create", "install", "launch", "logs", "stop", "delete"])
def test_a_dry_run_prints_the_commands_of_a_real_one(cloud, script):
    cloud.launch("0", "0")
    cloud.wait_for_exit()
    (cloud.root / "calls").write_text("")
    arguments = ["run.yaml", *AWKWARD] if script == "launch" else []
    printed = shlex.split(cloud.run(f"{script}.sh", *arguments, "--dry-run"), comments=True)
    assert cloud.calls() == []
    cloud.run(f"{script}.sh", *arguments)
    prefix = ["gcloud", "compute", "tpus", "queued-resources"]
    ran = [word for call in cloud.calls() for word in prefix + call]
    assert ran
    assert [os.path.basename(w) if w.startswith("/") else w for w in printed] == [
        os.path.basename(w) if w.startswith("/") else w for w in ran
    ]


def test_help_needs_no_settings(cloud):
    for script in {path.name for path in SCRIPTS.glob("*.s*")} - {"common.sh"}:
        output = cloud.run(script, "--help", TPU_NAME="")
        assert output.startswith("Usage: ") and script in output and "--dry-run" in output
    assert cloud.calls() == []


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({}, "--accelerator-type=v5litepod-16 --runtime-version=v2-alpha-tpuv5-lite --node-id=pod"),
        (
            {"TPU_TYPE": "v6e-32", "TPU_SPOT": "1", "TPU_SLICES": "2"},
            "--accelerator-type=v6e-32 --runtime-version=v2-alpha-tpuv6e"
            " --node-count=2 --node-prefix=pod --spot",
        ),
        (
            {"TPU_TYPE": "v9-8", "TPU_RUNTIME": "new", "TPU_CREATE_FLAGS": "--reserved --tags=*"},
            "--accelerator-type=v9-8 --runtime-version=new --node-id=pod --reserved --tags=*",
        ),
    ],
)
def test_create_requests_the_slice_and_waits_for_it(cloud, settings, flags):
    cloud.set_states("WAITING_FOR_RESOURCES OFFLINE PROVISIONING ACTIVE")
    cloud.run("create.sh", **settings)
    assert cloud.calls("create") == [
        f"create pod {flags} --zone=zone --project=project --quiet".split()
    ]
    assert len(cloud.calls("list")) == 4


def test_create_says_why_a_request_failed(cloud):
    cloud.set_states("FAILED")
    assert "the reason" in cloud.run("create.sh", status=1)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["run.yaml"], {"TPU_ZONE": ""}, "set TPU_ZONE"),
        (["run.yaml"], {"TPU_TYPE": "v9-8"}, "set TPU_RUNTIME"),
        (["run.yaml"], {"TPU_SPOT": "yes"}, "TPU_SPOT"),
        (["run.yaml"], {"TPU_SLICES": "0"}, "TPU_SLICES"),
        (["run.yaml", "--dryrun"], {}, "unknown option"),
        ([], {}, "Usage"),
        (["missing.yaml"], {}, "will not reach the workers"),
        (["ignored.yaml"], {}, "will not reach the workers"),
    ],
)
def test_a_mistake_is_refused_before_any_call(cloud, arguments, settings, message):
    assert message in cloud.run("relaunch.sh", *arguments, status=1, **settings)
    assert cloud.calls() == []


def test_install_copies_the_checkout_as_it_stands_without_ignored_files(cloud):
    (cloud.checkout / "deleted").touch()
    cloud.git("add", "deleted", "run.yaml")
    (cloud.checkout / "deleted").unlink()
    (cloud.checkout / "run.yaml").write_text("edited")
    (cloud.checkout / "-new file").touch()
    cloud.run("install.sh")
    for worker in cloud.workers:
        copied = {path.name for path in (worker / ".jaxdistill/code").iterdir()}
        assert copied == {".gitignore", ".python-version", "-new file", "run.yaml", "tpu_scripts"}
    assert cloud.read(".jaxdistill/code/run.yaml") == ["edited"] * 2
    assert all("--editable ./code[tpu]" in calls for calls in cloud.read("uv-calls"))


def test_install_rebuilds_the_environment_only_when_the_python_version_differs(cloud):
    for python_version in "3.12", "3.14", "3.14", "3.1":
        (cloud.checkout / ".python-version").write_text(f"{python_version}\n")
        cloud.run("install.sh")
        assert cloud.read(".jaxdistill/venv/version") == [f"Python {python_version}.1\n"] * 2
    assert [calls.count("venv --quiet") for calls in cloud.read("uv-calls")] == [3, 3]


@pytest.mark.parametrize("script", ["launch.sh", "relaunch.sh"])
def test_runtime_variables_are_forwarded_only_if_set(cloud, script):
    variables = {"JAX_COORDINATOR_PORT": "9000", "LIBTPU_INIT_ARGS": "--a=true --b='$x y'\n--c"}
    variables["TPU_HF_HUB_CACHE"] = "/mnt/disk/hub"
    cloud.run("install.sh")
    for settings, expected in (variables, list(variables.values())), ({}, ["unset"] * 3):
        cloud.run(script, "run.yaml", **settings)
        cloud.wait_for_exit()
        assert [words(text) for text in cloud.read("environment")] == [expected] * 2


def test_overrides_arrive_unchanged(cloud):
    cloud.run("install.sh")
    cloud.run("launch.sh", "run.yaml", *AWKWARD)
    cloud.wait_for_exit()
    expected = ["-m", "jaxdistill.train", "run.yaml", *AWKWARD]
    assert [words(text) for text in cloud.read("arguments")] == [expected] * 2


def test_the_token_travels_only_in_a_private_file(cloud):
    traced = {"HF_TOKEN": TOKEN, "SHELLOPTS": "xtrace"}
    output = cloud.run("relaunch.sh", "--dry-run", "run.yaml", **traced)
    assert cloud.calls() == []
    output += cloud.run("relaunch.sh", "run.yaml", **traced)
    assert cloud.read("token-seen") == [TOKEN + "\n"] * 2
    assert TOKEN not in f"{output} {cloud.calls()} {cloud.read('.jaxdistill/train.log')}"
    assert (cloud.workers[0] / ".jaxdistill/token").stat().st_mode & 0o777 == 0o600
    assert list((cloud.root / "tmp").iterdir()) == []


def test_a_run_outlives_ssh_and_keeps_others_out_until_it_is_stopped(cloud):
    cloud.launch("0", "wait")
    assert "already running" in cloud.run("launch.sh", "run.yaml", status=1)
    assert "already running" in cloud.run("install.sh", status=1)
    assert cloud.launches() == [1, 1]
    cloud.run("stop.sh")
    cloud.wait_for_exit()
    assert cloud.read(".jaxdistill/status") == ["exited 0\n", "exited 143\n"]


def test_logs_follow_every_worker_or_one(cloud):
    cloud.launch("wait", "1")
    following = cloud.start("logs.sh")
    assert following.stdout.readline().startswith("[w0] started")
    cloud.release()
    output = cloud.finish(following)
    assert "[w0] exited with status 0" in output and "[w1] exited with status 1" in output
    output = cloud.run("logs.sh", "1")
    assert "[w1] heading for 1" in output and "[w0]" not in output


@pytest.mark.parametrize(
    ("states", "outcomes", "changes", "launches"),
    [
        ("ABSENT CREATING ACCEPTED WAITING_FOR_RESOURCES PROVISIONING ACTIVE", "0", "create", 1),
        ("ACTIVE SUSPENDING SUSPENDED DELETING ABSENT ACTIVE", "143 0", "delete create", 2),
        ("ACTIVE ACTIVE ACTIVE SUSPENDED ABSENT ACTIVE", "134 0", "delete create", 2),
        ("ACTIVE ABSENT ACTIVE", "1 0", "create", 2),
        ("FAILED ABSENT ACTIVE", "0", "delete create", 1),
        ("SUSPENDED ABSENT " * 6 + "ACTIVE", "0", " ".join(["delete create"] * 6), 1),
        ("ACTIVE", "143 0", "", 2),
        ("ACTIVE " + "OFFLINE " * 6 + "ACTIVE", "0", "", 1),
        ("ACTIVE " + "ACTIVE:unreachable ACTIVE:skipped " * 3 + "ACTIVE", "0", "", 1),
    ],
    ids=[
        "first start",
        "preempted",
        "crashed before the preemption showed",
        "gone",
        "request failed",
        "preempted often",
        "signalled",
        "no network",
        "no ssh",
    ],
)
def test_relaunch_sees_a_run_through(cloud, states, outcomes, changes, launches):
    cloud.set_states(states)
    cloud.set_outcomes(outcomes, outcomes)
    assert "has finished" in cloud.run("relaunch.sh", "run.yaml")
    assert cloud.changes() == changes
    assert cloud.launches() == [launches] * 2


def test_relaunch_starts_again_after_a_worker_reboots(cloud):
    cloud.set_states("ACTIVE ACTIVE:unreachable ACTIVE:rebooted ACTIVE")
    cloud.set_outcomes("134 0", "0")
    cloud.run("relaunch.sh", "run.yaml")
    assert (cloud.changes(), cloud.launches()) == ("", [2, 2])


@pytest.mark.parametrize("peer", ["0", "1", "wait"])
def test_relaunch_stops_with_the_error_of_any_worker(cloud, peer):
    cloud.set_outcomes(peer, "1")
    output = cloud.run("relaunch.sh", "run.yaml", status=1)
    assert "[w1] heading for 1" in output and "the run failed" in output
    assert (cloud.changes(), cloud.launches()) == ("", [1, 1])


@pytest.mark.parametrize(
    ("state", "fault", "outcome"),
    [
        ("ABSENT", "no-quota", "0"),
        ("ACTIVE", "worker1/broken-install", "0"),
        ("FAILED", None, "0"),
        ("ACTIVE", None, "143"),
    ],
)
def test_relaunch_gives_up_on_a_setback_that_repeats(cloud, state, fault, outcome):
    cloud.set_states(state)
    cloud.set_outcomes(outcome, outcome)
    if fault:
        (cloud.root / fault).touch()
    assert "giving up after 5 setbacks" in cloud.run("relaunch.sh", "run.yaml", status=1)


def test_relaunch_waits_out_an_earlier_run_and_then_launches_the_code_it_began_with(cloud):
    cloud.launch("wait 0", "1 0")
    relaunch = cloud.start("relaunch.sh", "run.yaml")
    assert "running" in relaunch.stdout.readline()
    (cloud.checkout / "run.yaml").write_text("edited")
    cloud.release()
    cloud.finish(relaunch)
    assert cloud.launches() == [2, 2]
    assert cloud.read(".jaxdistill/code/run.yaml") == ["", ""]


@pytest.mark.parametrize(("status", "control"), [(0, ""), (1, ""), (143, "requeue 7\n")])
def test_slurm_requeues_only_a_run_that_was_signalled(cloud, status, control):
    job = {"SLURM_JOB_ID": "7", "SRUN_STATUS": str(status)}
    assert cloud.run("slurm.sbatch", "--dry-run", "run.yaml", **job).startswith("srun ")
    assert not (cloud.root / "srun").exists()
    assert cloud.run("slurm.sbatch", "run.yaml", *AWKWARD, status=status, **job) == control
    expected = ["--kill-on-bad-exit=0", "python", "-m", "jaxdistill.train", "run.yaml", *AWKWARD]
    assert words((cloud.root / "srun").read_text()) == expected
