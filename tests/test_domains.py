"""Routing of rows to teachers by domain."""

import functools
import json
import re

import chex
import jax
import optax
import pytest

from jaxdistill.data.stream import pack_responses
from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.generation import GenerationConfig, generate
from jaxdistill.rollouts.batching import pack_rollouts
from jaxdistill.teachers import Teacher
from jaxdistill.teachers import teacher as teachers_module
from jaxdistill.training import train
from jaxdistill.training.summary import summarize_run
from jaxdistill.utils.errors import UserError
from tests import builders
from tests.builders import WORDS, make_echo_rows, make_job, read_jsonl, write_jsonl

KEY = jax.random.key(0)


@pytest.fixture
def domain_config(configure, fixture_directory, tmp_path):
    rows = [row | {"domain": "ab"[i % 3 > 0]} for i, row in enumerate(make_echo_rows(9))]
    data = write_jsonl(tmp_path / "mixed.jsonl", rows)
    settings = (
        f"student.model={fixture_directory}/rollout_model",
        f"teachers.a.model={fixture_directory}/teacher",
        f"teachers.b.model={fixture_directory}/student",
        f"data={{train: {data}, eval: {data}}}",
        "train={steps: 2, batch_size: 9}",
        "rollout={max_new_tokens: 8, samples_per_prompt: 2}",
    )
    return lambda *overrides: configure(*settings, *overrides)


@pytest.mark.parametrize("name", ["kd", "mopd"])
def test_mixed_batch_gradient_is_the_sum_of_domain_gradients(domain_config, mesh, name):
    job = make_job(domain_config(f"objective.name={name}"))
    student, rows = job.models.student.load(KEY), dict(enumerate(job.datasets.rows[0]))
    teachers = {
        domain: Teacher(functools.partial(spec.load, KEY))
        for domain, spec in job.models.teachers.items()
    }
    rollouts = (
        job.environment.sample_rollouts(job.engines.train, student, rows, 2, KEY, StopRequest())
        if name == "mopd"
        else None
    )

    def compute_summed_gradient(rows, teachers):
        if rollouts:
            batch = pack_rollouts(
                job.packer,
                job.environment.score_rollouts(rows, rollouts, StopRequest()),
                per_sequence=True,
            )
        else:
            batch = pack_responses(job.packer, rows.values())
        gradient, metrics = job.train_step.compute_gradient(
            student, teachers, batch.microbatches, KEY
        )
        return optax.tree.scale(
            len(rows) if rollouts else batch.loss_token_count, gradient
        ), metrics

    mixed, metrics = compute_summed_gradient(rows, teachers)
    domain_gradients = []
    for domain, teacher in teachers.items():
        domain_rows = {index: row for index, row in rows.items() if row.domain == domain}
        gradient, domain_metrics = compute_summed_gradient(
            domain_rows, dict.fromkeys(teachers, teacher)
        )
        domain_gradients.append(gradient)
        for metric in {"nll", "advantage"} & domain_metrics.keys():
            assert metrics[f"{metric}/{domain}"] == pytest.approx(domain_metrics[metric], rel=1e-4)
    chex.assert_trees_all_close(mixed, optax.tree.add(*domain_gradients), atol=1e-4, rtol=1e-4)


def test_offloaded_teachers_give_equal_metrics_and_transfer_once_per_step(
    domain_config, tmp_path, monkeypatch
):
    domain_config = functools.partial(
        domain_config, "teachers={a: {cache: false}, b: {cache: false}}"
    )
    resident = train(domain_config())
    moves, move = [], teachers_module._move_weights

    def spy(model, kind):
        moves.append((model.head_VD.sharding.memory_kind, kind))
        return move(model, kind)

    monkeypatch.setattr(teachers_module, "_move_weights", spy)
    offloaded = train(
        domain_config("train.offload_teachers=true", f"output_dir={tmp_path}/offloaded")
    )
    assert builders.drop_timings(offloaded.metrics) == builders.drop_timings(resident.metrics)
    # Two teachers, for two steps and two evaluations.
    assert moves == [("device", "pinned_host")] * 2 + [("pinned_host", "device")] * 8


def test_teacher_equal_to_initial_student_stays_frozen(domain_config, fixture_directory):
    model = f"{{model: {fixture_directory}/rollout_model, init: random}}"
    first, *_, last = train(domain_config(f"student={model}", f"teachers.b={model}")).metrics
    assert first["eval/kl/b"] < 1e-6 < first["eval/kl/a"]
    assert last["eval/kl/b"] > 1e-4


def test_domain_comes_from_a_column_or_the_source_name(domain_config, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "up", "response": "one", "Topic": "b "}])
    sources = f"[{{path: {data}, name: a}}, {{path: {data}, columns: {{domain: topic}}}}]"
    job = make_job(domain_config(f"data.train={sources}"))
    assert [split[0].domain for split in job.datasets.splits.train] == ["a", "b"]


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"domain": "c"}, "the domain 'c' is unknown"), ({}, "the row has no domain")],
)
def test_unknown_domain_error_lists_the_known_ones(domain_config, tmp_path, extra, message):
    rows = [{"prompt": "up", "response": "one"} | columns for columns in ({"domain": "a"}, extra)]
    with pytest.raises(UserError, match=f"line 2: {message}. Expected one of a, b"):
        train(domain_config(f"data.train={write_jsonl(tmp_path / 'a.jsonl', rows)}"))


def test_summary_reports_a_domain_without_rows(domain_config, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "up", "response": "one", "domain": "a"}])
    entries = [
        text.plain
        for label, text in summarize_run(make_job(domain_config(f"data.eval={data}")))
        if label == "Domains"
    ]
    assert entries == ["no validation rows in b"]


def test_teacher_and_reward_errors_name_their_config_key(domain_config, tmp_path):
    with pytest.raises(UserError, match=re.escape("rewards.c: no such domain; teachers has a, b")):
        domain_config("rewards.c.name=exact")
    tokenizer = builders.make_tokenizer(special=(*builders.SPECIAL[:2], "<|stop|>"))
    with pytest.raises(UserError, match=r"teachers\.b\.model: .* must share a tokenizer"):
        train(
            domain_config(f"teachers.b.model={builders.write_model(tmp_path / 'other', tokenizer)}")
        )


TASKS = {"cat": lambda i: WORDS[(i + 1) % 10], "dog": lambda i: WORDS[-1 - i]}


def test_student_learns_two_tasks_from_two_specialized_teachers(configure, tmp_path):
    rows = [
        {"prompt": f"{task} {word}", "domain": task, "answer": answer(i)}
        for task, answer in TASKS.items()
        for i, word in enumerate(WORDS)
    ]
    prompts = write_jsonl(tmp_path / "prompts.jsonl", rows)

    def fine_tune(known_task):
        """Outside the known task, three of every four examples have a wrong answer."""
        examples = [
            row
            | ({"answer": rows[i - 1]["answer"]} if copy and row["domain"] != known_task else {})
            for i, row in enumerate(rows)
            for copy in range(4)
        ]
        data = write_jsonl(tmp_path / f"{known_task}.jsonl", examples)
        settings = f"data={{train: {data}, eval: null}}", "objective.name=sft"
        size = "train={steps: 150, batch_size: 20}"
        return train(configure(*settings, size, f"output_dir={tmp_path}/{known_task}")).model_dir

    def measure_accuracy(model):
        output = model.parent / "replies.jsonl"
        settings = {"model": str(model), "prompts": str(prompts), "output": str(output)}
        generate(GenerationConfig(**settings, temperature=0, max_new_tokens=4))
        is_correct = [row["messages"][-1]["content"] == row["answer"] for row in read_jsonl(output)]
        return sum(is_correct[:10]) / 10, sum(is_correct[10:]) / 10

    initial_model, cat, dog = map(fine_tune, ["neither", *TASKS])
    teachers = json.dumps({"cat": {"model": str(cat)}, "dog": {"model": str(dog)}})
    student = train(
        configure(
            f"student.model={initial_model}",
            f"teachers={teachers}",
            "objective.name=mopd",
            f"data={{train: {prompts}, eval: null}}",
            "rollout={max_new_tokens: 4, samples_per_prompt: 6}",
            "train.saved_samples=0",
            "train={steps: 80, batch_size: 10}",
            "optimizer.learning_rate=3e-3",
        )
    ).model_dir
    (cat_on_cat, cat_on_dog), (dog_on_cat, dog_on_dog) = (
        measure_accuracy(cat),
        measure_accuracy(dog),
    )
    assert max(*measure_accuracy(initial_model), cat_on_dog, dog_on_cat) <= 0.3
    assert min(cat_on_cat, dog_on_dog, *measure_accuracy(student)) >= 0.9
