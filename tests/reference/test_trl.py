"""`dpo` and `grpo` against TRL's trainers, and LoRA against PEFT."""

import dataclasses

import chex
import datasets
import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import trl

from jaxdistill.distributed.interrupts import StopRequest
from jaxdistill.models.safetensors_io import save_weights
from jaxdistill.models.weights import replace_weights
from jaxdistill.rollouts.batching import pack_rollouts
from jaxdistill.teachers import Teacher
from jaxdistill.training import export, train
from jaxdistill.training.checkpoints import CheckpointManager
from tests import builders
from tests.reference.test_parity import assert_same_logits, compute_logits, load_reference_model

KEY = jax.random.key(0)
CPU_OPTIONS = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


@pytest.fixture
def model_directories(tmp_path):
    """Two models whose heads have no padding rows, which TRL would include in the softmax."""
    tokenizer = builders.make_tokenizer(eos_token="<|im_end|>", pad_token="<|endoftext|>")
    shape = {"vocab_size": len(tokenizer), "eos_token_id": 2, "architectures": ["LlamaForCausalLM"]}
    return [builders.write_model(tmp_path / f"{n}", tokenizer, seed=n, **shape) for n in range(2)]


def pad_sequences(rows, side="right"):
    tensors = [torch.tensor(np.array(row)) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)


def assert_same_gradient(student, gradient, model, directory):
    save_weights(replace_weights(student, gradient), directory, jnp.float32)
    expected = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    assert max(np.abs(value).max() for value in expected.values()) > 0.01
    chex.assert_trees_all_close(builders.read_weights(directory), expected, atol=1e-5)


def test_dpo_matches_trl_in_loss_and_gradient(configure, model_directories, tmp_path, mesh):
    rows = builders.make_preference_rows(7)
    data = f"data={{train: {builders.write_jsonl(tmp_path / 'pairs.jsonl', rows)}, eval: null}}"
    model_overrides = (
        f"student.model={model_directories[0]}",
        f"teacher.model={model_directories[1]}",
    )
    job = builders.make_job(configure(*model_overrides, data, "objective={name: dpo, beta: 0.3}"))
    student, teachers = (
        job.models.student.load(KEY),
        {None: Teacher(lambda: job.models.teachers[None].load(KEY))},
    )
    microbatches = job.batches[0].microbatches
    assert len(microbatches) > 1
    gradient, metrics = job.train_step.compute_gradient(student, teachers, microbatches, KEY)

    trainer = trl.DPOTrainer(
        load_reference_model(model_directories[0]),
        load_reference_model(model_directories[1]),
        trl.DPOConfig(tmp_path / "trl", beta=0.3, **CPU_OPTIONS),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=job.models.chat.tokenizer,
    )
    sequences = [row.example[side] for side in range(2) for row in job.datasets.rows[0]]
    inputs = {
        "input_ids": pad_sequences(sequence.ids for sequence in sequences).long(),
        "attention_mask": pad_sequences(sequence.ids >= 0 for sequence in sequences).long(),
        "completion_mask": pad_sequences(sequence.is_response for sequence in sequences).long(),
    }
    (loss := trainer.compute_loss(trainer.model, inputs)).backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradient(student, gradient, trainer.model, tmp_path)


@pytest.mark.parametrize("kl_weight", [0, 0.1])
def test_grpo_gradient_matches_trl_on_stale_rollouts(
    configure, model_directories, tmp_path, mesh, kl_weight
):
    job = builders.make_job(
        configure(
            f"student.model={model_directories[0]}",
            f"teacher.model={model_directories[1]}",
            f"objective={{name: grpo, kl_weight: {kl_weight}}}",
            "reward.name=tests.custom_rewards:short",
            "rollout={max_new_tokens: 9, temperature: 0.8}",
        )
    )
    student, teachers = (
        job.models.student.load(KEY),
        {None: Teacher(lambda: job.models.teachers[None].load(KEY))},
    )
    stale_student = jax.tree.map(lambda weight: weight + 0.02 * jnp.sin(99 * weight), student)
    rows = dict(enumerate(job.datasets.rows[0]))
    rollouts = job.environment.sample_rollouts(
        job.engines.train, stale_student, rows, 4, KEY, StopRequest()
    )
    truncated = [
        r._replace(
            **{f: getattr(r, f)[: 4 + r.sample_index] for f in ("ids", "log_mu", "is_sampled")}
        )
        for r in rollouts
    ]
    groups = job.environment.score_rollouts(rows, truncated, StopRequest())
    batch = pack_rollouts(dataclasses.replace(job.packer, packed_lengths=(64,)), groups)
    gradient, metrics = job.train_step.compute_gradient(student, teachers, batch.microbatches, KEY)
    assert 0.05 < metrics["clipped_fraction"] < 0.5

    settings = {"beta": kl_weight, "epsilon_high": 0.28, "temperature": 0.8, "num_generations": 4}
    trainer = trl.GRPOTrainer(
        load_reference_model(model_directories[0]),
        lambda completions, **_: [0.0] * len(completions),
        trl.GRPOConfig(tmp_path / "trl", **settings, **CPU_OPTIONS),
        train_dataset=datasets.Dataset.from_list(builders.make_echo_rows(8)),
        processing_class=job.models.chat.tokenizer,
    )
    trainer.current_gradient_accumulation_steps = 1
    prompts, rewards = (
        [rows[r.prompt_index].prompt for r in truncated],
        np.array([g.rewards for g in groups]),
    )
    reward_std = rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4
    reference = job.models.teachers[None].load(KEY)

    def compute_reference_log_probs(prompt, completion):
        log_p = builders.compute_log_probs(
            reference, [*prompt, *completion.ids], len(job.models.chat.tokenizer), 0.8
        )
        return log_p[len(prompt) - 1 + np.arange(len(completion.ids)), completion.ids]

    inputs = {
        "prompt_ids": pad_sequences(prompts, "left").long(),
        "prompt_mask": pad_sequences((prompt >= 0 for prompt in prompts), "left").long(),
        "completion_ids": pad_sequences(r.ids for r in truncated).long(),
        "completion_mask": pad_sequences(r.is_sampled for r in truncated).long(),
        "old_per_token_logps": pad_sequences(r.log_mu for r in truncated),
        "ref_per_token_logps": pad_sequences(
            map(compute_reference_log_probs, prompts, truncated)
        ).float(),
        "advantages": torch.tensor((rewards - rewards.mean(1, keepdims=True)) / reward_std).ravel(),
        "num_items_in_batch": torch.tensor(batch.loss_token_count),
    }
    trainer.compute_loss(trainer.model.train(), inputs).backward()
    assert_same_gradient(student, gradient, trainer.model, tmp_path)


def test_a_lora_export_gives_the_trained_logits_merged_and_in_peft(
    configure, fixture_directory, tmp_path, mesh
):
    config = configure("lora={rank: 4, alpha: 12}", "export.adapter=true", "data.eval=null")
    adapter, tokens = train(config).model_dir, np.random.default_rng(0).integers(290, size=(2, 32))
    job = builders.make_job(config)
    checkpoints = CheckpointManager.for_reading(tmp_path / "run/checkpoints")
    student = checkpoints.restore_student(8, job.models.student.load(KEY))
    positions = np.broadcast_to(np.arange(32), tokens.shape)
    logits = np.array(student(tokens, positions, jnp.float32) @ student.head_VD.T)
    assert np.abs(logits - compute_logits(fixture_directory / "student", tokens)).max() > 0.5
    assert_same_logits(
        logits,
        peft.PeftModel.from_pretrained(
            load_reference_model(fixture_directory / "student"), adapter
        ),
        tokens,
    )
    assert_same_logits(
        logits, load_reference_model(adapter), tokens
    )  # transformers finds the base by itself
    assert_same_logits(logits, load_reference_model(export(tmp_path / "run")), tokens)
