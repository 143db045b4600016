"""The token weights that a run saves for its report follow the papers' formulas."""

import jax
import numpy as np
import pytest

from jaxdistill.training import train
from jaxdistill.utils.files import read_lines
from tests import builders

FORMULAS = {
    "sft": lambda p, q: [1],
    "rkld": lambda p, q: [q * np.log(p / q)],
    "kd": lambda p, q: [p - q],
    "hpd": lambda p, q: [q * np.log(p / q) + count * p for count in ((1, 2) if p > q else (0,))],
    "opd": lambda p, q: [np.log(p / q)],
}


@pytest.mark.parametrize("objective", FORMULAS)
def test_saved_token_weights_match_the_objective_formula(
    configure, fixture_directory, tmp_path, mesh, objective
):
    settings = (
        f"objective.name={objective}",
        f"student.model={fixture_directory}/rollout_model",
        "data.eval=null",
    )
    config = configure(*settings, "rollout.max_new_tokens=6", "train={steps: 2, saved_samples: 3}")
    train(config)
    job = builders.make_job(config)
    models = [spec.load(jax.random.key(0)) for spec in job.models.specs]
    chat, vocab_size = job.models.chat, job.train_step.head.vocab_size
    token_ids = {chat.decode_tokens(np.array([index]))[0]: index for index in range(vocab_size)}
    samples, checked_count = read_lines(tmp_path / "run/token_weights/1.jsonl"), 0
    for tokens, weights in ((sample["tokens"], sample["weights"]) for sample in samples):
        assert weights.index(next(filter(None, weights))) == tokens.index("assistant") + 2
        partial_indices = (
            index for index, text in enumerate(tokens) if not text or not text.isascii()
        )
        ids = [token_ids[text] for text in tokens[: next(partial_indices, None)]]
        q, p = (np.exp(builders.compute_log_probs(model, ids, vocab_size)) for model in models)
        for index, (token, weight) in enumerate(zip(ids[1:], weights[1:], strict=False)):
            if weight is not None and not (
                objective == "opd" and token in job.models.stop_token_ids
            ):
                candidates = FORMULAS[objective](p[index, token], q[index, token])
                assert any(
                    weight == pytest.approx(value, rel=2e-3, abs=1e-7) for value in candidates
                )
                checked_count += 1
    assert len(samples) == 3
    assert checked_count >= 2
