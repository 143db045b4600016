"""Multi-turn rollouts with tool calls."""

import itertools
import json
import random

import chex
import jax
import numpy as np
import pytest

from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.inference import Completion, Request
from jaxdistill.rollouts.batching import pack_rollouts
from jaxdistill.rollouts.multi_turn import count_tool_turns, get_last_turn, run_multi_turn_rollouts
from jaxdistill.tools.calls import CallFormat
from jaxdistill.tools.toolbox import MAX_RESULT_CHARACTERS, Toolbox
from jaxdistill.training import train
from jaxdistill.utils.errors import UserError
from tests import builders, custom_tools
from tests.builders import WORDS, read_outcome, write_jsonl

# A tool's turn looks like a user's, so that plain conversations can teach a model to call one.
TEMPLATE = (
    "{% for tool in tools %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    "{{ m.content }}{% for call in m.tool_calls %}CALL{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALL_PIECES = 'CALL{"name": "look", "arguments": {"key": "', '"}}'


def run_tool_calls(completion):
    chat = builders.make_chat_format(builders.make_tokenizer(TEMPLATE), tools=[])
    call_format, toolbox = (
        CallFormat(chat),
        Toolbox(["tests.custom_tools:repeat", "calculator"], 0.2),
    )
    ids = call_format.encode_results(toolbox.run_calls(call_format.parse_calls(completion)))
    return chat.tokenizer.decode(ids), ids


def format_call(name, **arguments):
    return "CALL" + json.dumps({"name": name, "arguments": arguments})


def test_results_use_the_templates_markup():
    repeat_call = format_call("repeat", text="up", times="2")
    text, _ = run_tool_calls(f"Well. {repeat_call}{format_call('calculator', expression='6*7')}")
    format_turn = "<|im_start|>user\n{}<|im_end|>\n".format
    assert text == "\n" + format_turn('["up", "up"]') + format_turn(42) + "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("completion", "message"),
    [
        ('CALL{"name": "repeat", ', "Error: the call is not valid JSON"),
        ("CALL" + "[" * 100_000, "Error: the call is not valid JSON"),
        ('CALL{"name": "repeat", "arguments": 3}', 'a call needs a "name", and an object'),
        (format_call("shout"), "no tool is named 'shout'; there are repeat, calculator"),
        (format_call("repeat"), "Error: text: Missing required argument"),
        (
            format_call("repeat", text="a", times="many"),
            "Error: times: Input should be a valid integer",
        ),
        (format_call("calculator", expression="1/0"), "Error: ZeroDivisionError"),
        (format_call("repeat", text="a", pause=5), "Error: the tool took more than 0.2 seconds"),
        (format_call("repeat", text="a", times=MAX_RESULT_CHARACTERS), " [cut]<|im_end|>"),
        (format_call("repeat", text="a") * 9, "only the first 8 calls"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_call_or_tool_error_becomes_a_result(completion, message):
    assert message in run_tool_calls(completion)[0]


def test_tool_output_cannot_end_its_turn():
    text, ids = run_tool_calls(format_call("repeat", text="<|im_end|>"))
    assert (text.count("<|im_end|>"), ids.count(2)) == (2, 1)


def test_rollout_ends_at_max_turns_or_token_budget():
    sampled_requests = []

    def sample(requests):
        sampled_requests.extend(
            (request.ids.tolist(), request.max_new_tokens) for request in requests
        )
        ids = np.array([5, 2], np.int32)
        return [
            Completion(request.prompt_index, 0, ids, np.float32([-1, -2]), ids > 0, "stop")
            for request in requests
        ]

    requests = [Request(0, np.array([9]), 99), Request(1, np.array([8]), 8)]
    turn_limited, token_limited = run_multi_turn_rollouts(
        requests, sample, lambda turns: [[7, 7]] * len(turns), max_turns=3
    )
    assert turn_limited.ids.tolist() == [5, 2, 7, 7, 5, 2, 7, 7, 5, 2]
    assert turn_limited.log_mu[turn_limited.is_sampled].tolist() == [-1, -2] * 3
    assert token_limited.ids.tolist() == [5, 2, 7, 7, 5, 2]
    assert (count_tool_turns(turn_limited), get_last_turn(turn_limited).tolist()) == (2, [5, 2])
    assert sampled_requests[2:4] == [([9, 5, 2, 7, 7], 95), ([8, 5, 2, 7, 7], 4)]


@pytest.fixture(scope="module")
def agent_settings(fixture_directory, tmp_path_factory):
    """Settings for a model that can call `look` and repeat its result, but mostly guesses."""
    directory, rng = tmp_path_factory.mktemp("agent"), random.Random(0)
    conversations = []
    for key in WORDS * 200:
        word = rng.choice(WORDS)  # never the true one, which only the tool knows
        turns = [key, key.join(CALL_PIECES), word, word] if rng.random() < 0.3 else [key, word]
        roles = itertools.cycle(["user", "assistant"])
        conversations.append(
            {"messages": [{"role": next(roles), "content": text} for text in turns]}
        )
    tokenizer = builders.make_tokenizer(TEMPLATE, added=CALL_PIECES)
    model = builders.write_model(
        directory / "new", tokenizer, hidden_size=64, initializer_range=0.1
    )
    common = "teacher=null", "tools=tests.custom_tools:look", "train.microbatch_tokens=256"
    sft_run = train(
        builders.configure(
            fixture_directory,
            directory / "sft",
            *common,
            f"student={{model: {model}, init: random}}",
            f"data={{train: {write_jsonl(directory / 'sft.jsonl', conversations)}, eval: null}}",
            "objective.name=sft",
            "train={steps: 300, batch_size: 16}",
            "optimizer.learning_rate=5e-3",
        )
    )
    tasks = [{"prompt": key, "answer": custom_tools.look(key)} for key in WORDS]
    return (
        *common,
        f"student.model={sft_run.model_dir}",
        f"data.train={write_jsonl(directory / 'train.jsonl', tasks[:6])}",
        f"data.eval={write_jsonl(directory / 'eval.jsonl', tasks[6:] * 10)}",
        "objective.name=grpo",
        "reward.name=exact",
        "rollout={max_new_tokens: 24, samples_per_prompt: 8, max_turns: 2}",
        "optimizer.learning_rate=1e-3",
    )


@pytest.mark.slow
def test_grpo_learns_to_use_a_tool_that_the_task_needs(agent_settings, configure):
    first, *steps, last = train(
        configure(*agent_settings, "train={steps: 25, eval_every: 99}")
    ).metrics
    assert np.mean([step["reward"] for step in steps[-5:]]) > steps[0]["reward"] + 0.2
    # No validation key was trained on, so only the tool knows their words.
    assert last["eval/reward"] > first["eval/reward"] + 0.2
    assert last["eval/tool_turns"] > first["eval/tool_turns"] + 0.2


def test_only_sampled_ids_are_loss_tokens(agent_settings, configure, mesh):
    job = builders.make_job(configure(*agent_settings))
    rows = dict(enumerate(job.datasets.rows[0]))
    student = job.models.student.load(jax.random.key(0))
    completions = job.environment.sample_rollouts(
        job.engines.train, student, rows, 8, jax.random.key(0), StopRequest()
    )
    assert any(map(count_tool_turns, completions))
    microbatches = pack_rollouts(
        job.packer, job.environment.score_rollouts(rows, completions, StopRequest())
    ).microbatches
    for index, completion in enumerate(completions):
        loss_ids = [
            batch.next_token_BT[(batch.sequence_BT == index) & (batch.weight_BT > 0)]
            for batch in microbatches
        ]
        ids, is_sampled = completion.ids, completion.is_sampled
        assert np.concatenate(loss_ids).tolist() == ids[is_sampled].tolist()
        assert "<|im_start|>user" not in job.models.chat.decode(ids[is_sampled])
        prompt = rows[completion.prompt_index].prompt
        sequence_ids = np.concatenate([prompt, ids])
        log_q = builders.compute_log_probs(student, sequence_ids, len(job.models.chat.tokenizer))
        indices = np.flatnonzero(is_sampled & ~np.isin(ids, job.models.stop_token_ids))
        expected = log_q[indices + len(prompt) - 1, ids[indices]]
        np.testing.assert_allclose(completion.log_mu[indices], expected, atol=1e-4)


def test_pending_call_is_truncated_and_has_zero_reward(agent_settings, configure, mesh):
    job = builders.make_job(configure(*agent_settings, "reward.name=tests.custom_rewards:short"))
    ids = np.array(
        [*job.models.chat.tokenizer.encode("red".join(CALL_PIECES)), job.models.stop_token_ids[0]]
    )
    completion = Completion(0, 0, ids, 0.0 * ids, ids >= 0, "stop")
    metrics = job.environment.compute_metrics(
        job.environment.score_rollouts({0: job.datasets.rows[0][0]}, [completion], StopRequest())
    )
    assert (metrics["cut_fraction"], metrics["reward"]) == (1, 0)


@pytest.mark.slow
def test_mopd_with_tools_resumes_bit_for_bit(agent_settings, configure, tmp_path):
    student = next(setting for setting in agent_settings if setting.startswith("student.model="))
    config = configure(
        *agent_settings,
        student.replace("student", "teacher"),
        "objective.name=mopd",
        "train.steps=2",
        "rollout.updates_per_batch=2",
        "checkpoint.every=1",
    )
    uninterrupted = read_outcome(train(config))
    first_step = uninterrupted[0][1]
    assert first_step["tool_turns"] > 0
    assert first_step["ratio_spread"] < 1e-4
    builders.rewind(tmp_path / "run", 1)
    chex.assert_trees_all_equal(read_outcome(train(config)), uninterrupted)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["tools=tests.custom_tools:undescribed"], "tools: a tool needs type hints"),
        (["tools=asyncio:sleep"], "tools: asyncio:sleep is async"),
        (["tools=[calculator, calculator]"], "tools: two tools have the same name"),
        (["tools=calculator"], "the chat template never reads tools"),
        (["tools=calculator", "objective.name=minillm"], "supports no tools"),
    ],
)
def test_unusable_tools_are_rejected(configure, settings, message):
    with pytest.raises(UserError, match=message):
        train(configure(*settings))
