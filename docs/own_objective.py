"""Trains with an objective and a reward of one's own. It needs no network: the models are tiny."""

from typing import Any

from jaxdistill import api


def guided(targets: api.Targets, *, pull: float) -> api.Loss:
    """REINFORCE on the reward, with a pull towards the teacher at each position."""
    log_q_N = targets.student.log_prob(targets.token_N)
    reinforce_N = api.weighted_nll(targets.rollout.outcome_N, log_q_N)
    gap_N = api.kl(targets.teacher.log_probs(), targets.student.log_probs())
    return api.Loss(reinforce_N + pull * gap_N, {"gap": gap_N})


def word_overlap(reply: str, row: dict[str, Any]) -> float:
    """How much the reply's words are those of the row's own."""
    said, expected = set(reply.split()), set(row["response"].split())
    return len(said & expected) / len(said | expected)


if __name__ == "__main__":
    settings = [
        "output_dir=runs/own",
        "objective={name: '__main__:guided', options: {pull: 1.0}}",
        "reward.name=__main__:word_overlap",
        "rollout={max_new_tokens: 12, samples_per_prompt: 4}",
        "train={steps: 30, batch_size: 8, log_every: 10}",
    ]
    result = api.train(api.load_config("tiny", settings))
    first, *_, last = (line for line in result.metrics if "eval/reward" in line)
    print(f"The held-out reward went from {first['eval/reward']:.2f} to {last['eval/reward']:.2f}.")
