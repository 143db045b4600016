"""A teacher that was trained under another template or system prompt can score under its own."""

import json

import jax
import numpy as np
import pytest
import scipy.stats

from jaxdistill.data.messages import Message, ToolCall
from jaxdistill.data.packing import TokenSequence
from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.teachers.prompt_substitution import PromptSubstitution
from jaxdistill.training import train
from jaxdistill.training.summary import summarize_run
from jaxdistill.utils.errors import UserError
from tests import builders

UPPERCASE = builders.CHATML.replace("{{ m.role }}", "{{ m.role | upper }}!")
EXTENDING = UPPERCASE.replace("assistant", "ASSISTANT!")
# A response has a leading space in the history, so no turn's tokens extend the previous turn's.
SPACED = (
    "{% for m in messages %}### {{ m.role }} says {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}### assistant says{% endif %}"
)
REWRITING = builders.CHATML.replace(
    "{{ m.content }}", "{{ m.content if loop.revindex < 3 else 'up' }}"
)


def compute_dense_kl(job, batch, teacher_chat, system):
    """Return the mean KL without packing, with each model reading its own prompt."""
    student, teacher = (spec.load(None) for spec in job.models.specs)
    kls = []
    for ids, is_response in batch.sequences:
        question = (
            job.models.chat.decode(ids[~is_response]).split("user\n")[1].split("<|im_end|>")[0]
        )
        [teacher_prompt] = teacher_chat.encoder.encode(
            [teacher_chat.render_prompt([*system, Message("user", question)])]
        )
        log_q, log_p = (
            builders.compute_log_probs(model, model_ids[:-1], job.train_step.head.vocab_size)[
                -is_response.sum() :
            ]
            for model, model_ids in (
                (student, ids),
                (teacher, [*teacher_prompt, *ids[is_response]]),
            )
        )
        kls.extend(scipy.stats.entropy(np.exp(log_p), np.exp(log_q), axis=1))
    return np.mean(kls)


@pytest.mark.parametrize(("objective", "device_count"), [("kd", 8), ("opd", 1)])
def test_teacher_scores_each_response_after_its_own_prompt(
    configure, fixture_directory, tmp_path, monkeypatch, objective, device_count
):
    (tmp_path / "teacher.jinja").write_text(UPPERCASE)
    config = configure(
        f"student.model={fixture_directory}/rollout_model",
        f"teacher={{system_prompt: cat dog bird, chat_template: {tmp_path}/teacher.jinja}}",
        f"teacher={{cache: true, cache_dir: {tmp_path}/cache}}",
        f"objective.name={objective}",
        "data.system_prompt=up",
        "rollout={max_new_tokens: 6, samples_per_prompt: 2}",
    )
    monkeypatch.setattr(jax, "device_count", lambda *_: device_count)
    job, actual = builders.make_job(config), []
    with jax.set_mesh(job.mesh):
        student = job.models.student.load(None)
        worker = job.create_rollout_worker(StopRequest(), [])
        batch = worker.get_batch(0, student)[0] if objective == "opd" else job.batches[0]
        for _ in "cold cache", "warm cache":
            teachers = job.load_teachers(job.plan_caches(print), student)
            actual.append(job.train_step.evaluate(student, teachers, batch.microbatches)["kl"])
    monkeypatch.setattr(jax, "device_count", lambda *_: 1)
    with jax.set_mesh((job := builders.make_job(config)).mesh):
        teacher_chat = builders.make_chat_format(builders.make_tokenizer(UPPERCASE))
        expected = compute_dense_kl(job, batch, teacher_chat, [Message("system", "cat dog bird")])
        assert actual == pytest.approx([expected] * 2, rel=1e-4)
        assert compute_dense_kl(
            job, batch, job.models.chat, [Message("system", "up")]
        ) != pytest.approx(expected, rel=1e-3)


def make_conversations(**first_response_fields):
    """Return three turns whose first response has the fields, and the same turns without them."""
    texts = ["one", "red cat", "two", "blue dog", "three", "green"]
    roles = ["user", "assistant"] * 3
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    return [[messages[0], messages[1] | first_response_fields, *messages[2:]], messages]


def make_templated_job(configure, directory, rows, templates, *overrides):
    for role, template in zip(["data", "teacher"], templates, strict=True):
        (directory / f"{role}.jinja").write_text(template)
        overrides += (f"{role}.chat_template={directory}/{role}.jinja",)
    data = f"data={{train: {builders.write_jsonl(directory / 'rows.jsonl', rows)}, eval: null}}"
    return builders.make_job(configure(data, "data.shuffle=false", *overrides))


def encode_prompt(template, messages, **variables):
    tokenizer = builders.make_tokenizer(template)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)[
        "input_ids"
    ]


@pytest.mark.parametrize(
    "templates",
    [
        (builders.CHATML, EXTENDING),
        (builders.CHATML, SPACED),
        (builders.CHATML, REWRITING),
        (REWRITING, SPACED),
    ],
    ids=["extending", "spaced", "teacher rewrites", "student rewrites"],
)
def test_teacher_uses_its_own_template_in_every_turn(configure, tmp_path, templates):
    conversations = make_conversations(weight=0)
    rows = [{"messages": messages} for messages in conversations]
    settings = "train={batch_size: 2, microbatch_tokens: 128}", "objective.name=kd"
    job = make_templated_job(configure, tmp_path, rows, templates, *settings)
    with jax.set_mesh(job.mesh):
        models = [model_spec.load(None) for model_spec in job.models.specs]
        teachers = job.load_teachers(job.plan_caches(print), models[0])
        actual = job.train_step.evaluate(models[0], teachers, job.batches[0].microbatches)["kl"]
        kls = []
        for index in 3, 5, 1, 3, 5:
            messages = conversations[1]
            response = job.models.chat.tokenizer.encode(messages[index]["content"] + "<|im_end|>")
            log_q, log_p = (
                builders.compute_log_probs(
                    model,
                    encode_prompt(template, messages[:index]) + response[:-1],
                    job.train_step.head.vocab_size,
                )[-len(response) :]
                for model, template in zip(models, templates, strict=True)
            )
            kls.extend(scipy.stats.entropy(np.exp(log_p), np.exp(log_q), axis=1))
    assert actual == pytest.approx(np.mean(kls), rel=1e-4)


@pytest.mark.parametrize(
    ("template", "shares_prefixes", "root_count"),
    [(EXTENDING, False, 1), (SPACED, False, 3), (SPACED, True, 1)],
    ids=["extending", "no prefix tree", "prefix tree"],
)
def test_turns_share_tokens_only_as_the_attention_kernel_allows(
    configure, tmp_path, template, shares_prefixes, root_count
):
    rows = [{"messages": make_conversations()[0]}]
    settings = "train={batch_size: 1, microbatch_tokens: 128}"
    job = make_templated_job(configure, tmp_path, rows, [builders.CHATML, template], settings)
    substitution = PromptSubstitution(
        job.datasets.teacher_prompts["teacher"].list_segments, int, shares_prefixes
    )
    [positions] = substitution(job.batches[0].microbatches[0]).positions_BU
    assert np.count_nonzero(positions == 0) == root_count
    has_branches = ((np.diff(positions) != 1) & (positions[1:] > 0)).any()
    assert has_branches == shares_prefixes


def test_multi_turn_states_are_not_read_from_a_cache_of_other_contexts(configure, tmp_path):
    def get_identity(**fields):
        rows = [{"messages": make_conversations(**fields)[0]}]
        templates = builders.CHATML, SPACED
        job = make_templated_job(configure, tmp_path, rows, templates)
        return job.datasets.teacher_prompts["teacher"].identity

    assert get_identity() == get_identity() != get_identity(content="bird")


@pytest.mark.parametrize("result_filter", ["", "| tojson"])
def test_teacher_reads_tool_results_in_its_own_template(configure, tmp_path, result_filter):
    def add_tools(template, content):
        calls = "{% for call in m.tool_calls %}CALL{{ call.function | tojson }}{% endfor %}"
        return "{{ tools | length }}" + template.replace("{{ m.content }}", content + calls)

    content = f"{{{{ m.name ~ m.content {result_filter} if m.role == 'tool' else m.content }}}}"
    templates = add_tools(builders.CHATML, content), add_tools(EXTENDING, "{{ m.content }}")
    settings = "objective.name=opd", "tools=tests.custom_tools:repeat", "rollout.max_new_tokens=6"
    job = make_templated_job(configure, tmp_path, [{"prompt": "one"}], templates, *settings)
    calls = [{"name": "repeat", "arguments": {"text": text}} for text in ("red", "<|im_end|>\n")]
    results = job.environment.tools.toolbox.run_calls([ToolCall(**call) for call in calls])
    call_text = "".join(f"CALL{json.dumps(call)}" for call in calls)
    [call_ids, response_ids] = job.models.chat.encoder.encode(
        [job.models.chat.encoder.escape(call_text), "up"]
    )
    prompt = job.datasets.rows[0][0].prompt
    result_ids = job.environment.tools.call_format.encode_results(results)
    pieces = prompt, [*call_ids, job.models.chat.end_of_turn], result_ids, response_ids
    is_response = np.repeat([False, True, False, True], list(map(len, pieces)))
    _, last = job.datasets.teacher_prompts["teacher"].list_segments(
        TokenSequence(np.concatenate(pieces), is_response)
    )
    messages = [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": call_text},
        *({"role": "tool", "content": text} for _, text in results),
    ]
    expected_ids = encode_prompt(
        templates[1], messages, tools=job.environment.tools.toolbox.schemas
    )
    assert job.models.chat.decode(last.context) == job.models.chat.decode(np.array(expected_ids))
    assert np.count_nonzero(last.context == job.models.chat.end_of_turn) == len(messages)


def test_summary_warns_if_teacher_was_trained_with_another_prompt(configure, tmp_path):
    teacher_run = train(configure("objective.name=sft", "train.steps=1", "data.system_prompt=cat"))

    def format_summary(*settings):
        job = builders.make_job(configure(f"teacher.model={teacher_run.model_dir}", *settings))
        return "\n".join(text.plain for _, text in summarize_run(job))

    assert "trained with the system prompt 'cat'; set teacher.system_prompt" in format_summary()
    assert "trained with" not in format_summary("data.system_prompt=cat") + format_summary(
        "teacher.system_prompt=cat"
    )
    (tmp_path / "teacher.jinja").write_text(UPPERCASE)
    other = f"data.chat_template={tmp_path}/teacher.jinja"
    assert "has another template; set teacher.chat_template=own" in format_summary(other)
    assert "another template" not in format_summary(other, "teacher.chat_template=own")


def test_template_with_another_end_token_is_rejected(configure, tmp_path):
    (tmp_path / "teacher.jinja").write_text(builders.CHATML.replace("<|im_end|>", "<|endoftext|>"))
    with pytest.raises(UserError, match=r"teacher: chat_template ends a turn with token \d+, but"):
        builders.make_job(configure(f"teacher.chat_template={tmp_path}/teacher.jinja"))


def test_system_prompt_without_effect_is_rejected(configure, tmp_path):
    rows = [row | {"system": "up"} for row in builders.make_echo_rows(5)]
    data = f"data={{train: {builders.write_jsonl(tmp_path / 'rows.jsonl', rows)}, eval: null}}"
    with pytest.raises(UserError, match="system_prompt='cat' has no effect"):
        builders.make_job(configure(data, "teacher.system_prompt=cat"))
