"""Compares `generate` with `transformers`."""

import jax
import numpy as np
import pytest
import torch
import transformers

from jaxdistill.generation import GenerationConfig, generate
from jaxdistill.inference import SamplingParams
from tests import builders
from tests.reference.test_parity import FAMILIES, load_reference_model, save_random_model

QUESTIONS = [
    "Hi",
    "What is the capital of Norway?",
    "Write a Python function that reverses a list.",
    "A baker sells 12 loaves an hour, at 3 euros each, from seven in the morning until noon. "
    "After that she halves the price and sells 20 more. How much has she taken by the evening?",
    "Summarize this. " + "The river rose in the night, and the town moved uphill. " * 12,
]


def assert_greedy_outputs_match(name, questions, directory, max_new_tokens):
    """jaxdistill decodes all prompts in one batch, and `transformers` one at a time."""
    prompts = builders.write_jsonl(directory / "in.jsonl", [{"prompt": text} for text in questions])
    files = {"prompts": str(prompts), "output": str(directory / "out.jsonl")}
    generate(GenerationConfig(model=name, **files, temperature=0, max_new_tokens=max_new_tokens))
    lines = builders.read_jsonl(directory / "out.jsonl")
    model, tokenizer = (
        load_reference_model(name),
        transformers.PreTrainedTokenizerFast.from_pretrained(name),
    )
    settings = {"eos_token_id": [2], "do_sample": False, "max_new_tokens": max_new_tokens}
    settings["suppress_tokens"] = list(range(len(tokenizer), model.config.vocab_size)) or None
    for line in lines:
        *context, response = line["messages"]
        prompt = tokenizer.apply_chat_template(
            context, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, **settings)[0, prompt["input_ids"].shape[1] :]
        stop_text = "<|im_end|>" if line["finish_reason"] == "stop" else ""
        assert response["content"] + stop_text == tokenizer.decode(ids)
        assert line["reply_tokens"] == len(ids)
    return lines


@pytest.mark.usefixtures("hub")
def test_greedy_completions_match_for_pretrained_smollm2(tmp_path):
    lines = assert_greedy_outputs_match(
        "HuggingFaceTB/SmolLM2-135M-Instruct", QUESTIONS, tmp_path, 80
    )
    assert {line["finish_reason"] for line in lines} == {"stop", "length"}


@pytest.mark.parametrize(
    "family", ["llama3", "qwen2", "qwen3", "mistral", "gemma3", "qwen3-yarn", "gemma3-yarn"]
)
def test_greedy_completions_match_for_each_family(tmp_path, family):
    save_random_model(tmp_path / "model", family, eos_token_id=2)
    lines = assert_greedy_outputs_match(str(tmp_path / "model"), QUESTIONS[:2], tmp_path, 40)
    assert max(line["reply_tokens"] for line in lines) > FAMILIES[family].get("sliding_window", 0)


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 1.0), (5000, 0.9), (20, 0.6)])
def test_temperature_top_k_and_top_p_give_the_same_probabilities(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, (500, 3000)).astype(np.float32)
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    expected = warpers(None, torch.tensor(logits)).log_softmax(1).numpy()
    sample_tokens = jax.jit(SamplingParams(3000, (), 0.7, top_k, top_p).sample_tokens)
    tokens, log_mu = sample_tokens(logits, jax.random.split(jax.random.key(0), 500))
    np.testing.assert_allclose(log_mu, expected[np.arange(500), tokens], atol=1e-3)
