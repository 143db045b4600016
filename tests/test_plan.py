"""Selection of the parallel plan, and the `plan` command."""

import json
import re
import shutil

import pytest

from benchmarks import simulated_pod
from jaxdistill import plan as command
from jaxdistill.config import load_config
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.training import plan, train
from jaxdistill.utils.errors import UserError
from tests.builders import make_job, write_jsonl

# Qwen2.5's published parameter counts.
STUDENT_PARAMETERS, TEACHER_PARAMETERS = 1_543_714_304, 7_615_616_512


@pytest.fixture(scope="module")
def paper_config(tmp_path_factory):
    """The model directories contain no weights."""
    config = simulated_pod.write_paper_config(tmp_path_factory.mktemp("paper"))
    return lambda *overrides: load_config(config, overrides)


@pytest.mark.parametrize(
    ("name", "count", "slice_count"),
    [
        ("v5e-64", 64, 1),
        ("v5litepod-16", 16, 1),
        ("v5p-128", 64, 1),
        ("2xv6e-32", 64, 2),
        ("8 \N{MULTIPLICATION SIGN} H100", 8, 1),
        ("32xA100-40GB", 32, 4),
        ("h200", 1, 1),
    ],
)
def test_hardware_names_are_parsed(name, count, slice_count):
    hardware = Hardware.from_name(name)
    assert (hardware.device_count, hardware.slice_count) == (count, slice_count)


@pytest.mark.parametrize("name", ["v5e", "v4-3", "0xH100", "12xH100", "H100-8", "abacus", " "])
def test_unknown_hardware_name_lists_the_known_ones(name):
    with pytest.raises(UserError, match=r"Known: .*v6e"):
        Hardware.from_name(name)


def test_estimates_match_closed_form_values(paper_config, capsys):
    result = plan(paper_config(), "8xH100")
    assert (result.layout.shape, result.steps, result.tokens) == ((1, 8, 1), 10, 10 * 64 * 10_240)
    resident_bytes = result.memory.weights, result.memory.optimizer, result.memory.teachers
    assert resident_bytes == pytest.approx(
        (4 * STUDENT_PARAMETERS / 8, 8 * STUDENT_PARAMETERS / 8, 2 * TEACHER_PARAMETERS / 8),
        rel=1e-3,
    )
    # Per token: two FLOPs per weight, and two per attended key and query dimension.
    student_flops = 2 * STUDENT_PARAMETERS + 28 * 2 * 1536 * 10_240
    teacher_flops = 2 * (TEACHER_PARAMETERS - 152_064 * 3584) + 28 * 2 * 3584 * 10_240
    flops = result.tokens * ((4 if result.layout.remat else 3) * student_flops + teacher_flops)
    assert result.seconds == pytest.approx(flops / (0.4 * 8 * 989e12), rel=0.01)
    output = capsys.readouterr().out
    assert "Attention  fused" in output
    assert f"Cache      about {2 * 10_075 * (2 * 3584 + 4) / 2**20:.1f} MiB" in output


def test_low_memory_selects_remat_then_tensor_parallelism_then_prints_advice(paper_config, capsys):
    def get_remat_and_tensor(hardware, *settings):
        result = plan(paper_config(*settings), hardware)
        assert result.fits
        return result.layout.remat, result.layout.shape.tensor

    assert get_remat_and_tensor("v6e-64") == (False, 1)
    assert get_remat_and_tensor("v5e-64") == (True, 1)
    assert get_remat_and_tensor(
        "v6e-64", "data.max_length=20480", "train={remat: false, microbatch_tokens: 20480}"
    ) == (False, 2)
    assert not plan(paper_config(), "v5e-1").fits
    assert re.search(r"may NOT fit in 15.2 GiB\. Try .*more devices", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("hardware", "settings", "shape"),
    [
        ("4xv6e-16", [], (4, 16, 1)),
        ("16xH100", [], (2, 8, 1)),
        ("6xH100", [], (3, 2, 1)),  # 3 does not divide the teacher's hidden size
        ("8xH100", ["train.batch_size=4"], (1, 4, 2)),  # otherwise half would be idle
        ("8xH100", ["mesh.data=2"], (2, 4, 1)),
        ("8xH100", ["mesh.data=-1"], (8, 1, 1)),
    ],
)
def test_mesh_depends_on_interconnect_models_and_batch_size(
    paper_config, hardware, settings, shape
):
    assert make_job(paper_config(*settings), hardware).plan.shape == shape


@pytest.mark.parametrize(
    ("hardware", "mesh", "message"),
    [
        ("8xH100", "{data: 3}", "mesh: data=3 does not fit the 8 device(s)"),
        ("8xH100", "{tensor: 4}", "mesh.tensor=4 must divide student.model's 2 key/value heads"),
        (
            "6xH100",
            "{fsdp: 6}",
            "hidden size of 3584. Leave mesh unset to have one chosen, such as data=3",
        ),
        ("2xv5e-8", "{data: 1}", "mesh.data=1 must be a multiple of the 2 TPU slices"),
    ],
)
def test_invalid_mesh_is_rejected(paper_config, hardware, mesh, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan(paper_config(f"mesh={mesh}"), hardware)


def test_teachers_are_offloaded_only_when_they_do_not_fit(paper_config):
    model = paper_config().teacher.model
    teachers = {name: {"model": model, "cache_max_gib": i + 1} for i, name in enumerate("abcde")}
    source = {"path": paper_config().data.train[0].path, "name": "a"}
    config = paper_config(f"teachers={json.dumps(teachers)}", f"data.train={json.dumps(source)}")
    assert make_job(config, "1xH100").plan.offloads_teachers
    assert not make_job(config, "8xH100").plan.offloads_teachers


def test_train_matches_plan(configure, fixture_directory, eight_devices, capsys, tmp_path):
    eight_devices()
    settings = "train={steps: 4, microbatch_tokens: null}", f"output_dir={tmp_path}/run"
    command.main([str(fixture_directory / "config.yaml"), *settings])
    planned = capsys.readouterr().out.replace("Tokenizing; later runs will reuse the result.\n", "")
    assert not (tmp_path / "run").exists()
    tokens = sum(line.get("tokens", 0) for line in train(configure(*settings)).metrics)
    summary, _, forecast = planned.partition("Tokens ")
    assert "Mesh       8 x cpu (data=1, fsdp=8, tensor=1)" in summary
    assert capsys.readouterr().out.startswith(summary)
    assert f"about {tokens:,} in total" in forecast


def test_short_last_step_is_counted_once(configure, tmp_path):
    data = write_jsonl(tmp_path / "same.jsonl", [{"prompt": "up", "response": "up"}] * 101)
    config = configure(f"data.train={data}", "train={epochs: 1, batch_size: 10}")
    assert plan(config).tokens == 101 * make_job(config).datasets.splits.train[0].lengths[0]


def test_plan_validates_data_and_tokenizers(configure, fixture_directory, tmp_path):
    with pytest.raises(UserError, match="rows would be truncated or dropped"):
        plan(configure("data.max_length=8"), "v5e-8")
    other = shutil.copytree(fixture_directory / "teacher", tmp_path / "other")
    tokenizer = other / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|im_start|>", "<|begin|>"))
    with pytest.raises(UserError, match=r"teacher\.model: .*share a tokenizer"):
        plan(configure(f"teacher.model={other}"), "v5e-8")


def test_out_of_memory_error_suggests_settings(configure):
    with pytest.raises(UserError, match=r"ran out of memory\. Try train\.remat=true"):
        train(configure("objective.name=tests.custom_objectives:exhaust_memory"))
