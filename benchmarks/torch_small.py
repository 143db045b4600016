"""The small reproduction's `sft`, `hpd` and `mopd` in PyTorch, independent of jaxdistill.

It starts from that recipe's base model and teachers, and uses its selected learning rates.
"""

import argparse
import functools
import json
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from benchmarks.torch_hpd import Example, compute_microbatch_loss, load_model

RUNS, TASKS = Path("runs/small"), Path("runs/small-tasks")
DOMAINS = ("add", "sort", "shift")

Losses = Callable[[PreTrainedModel], Iterator[torch.Tensor]]  # yields a student's loss at each step


def load_trial_model(trial: str) -> PreTrainedModel:
    return load_model(f"{RUNS}/{trial}/model", torch.float32, is_random=False)


@functools.cache
def load_tokenizer() -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast.from_pretrained(RUNS / "base/model", padding_side="left")


def read_examples(split: str, domain: str) -> list[Example]:
    examples = []
    for row in map(json.loads, (TASKS / f"{split}-{domain}.jsonl").read_text().splitlines()):
        user = [{"role": "user", "content": row["prompt"]}]
        prompt = load_tokenizer().apply_chat_template(user, add_generation_prompt=True)["input_ids"]
        # A response follows other text, so it has no leading space.
        response = load_tokenizer().encode(f"\n{row['response']}", add_special_tokens=False)[2:]
        examples.append((prompt, [*response, load_tokenizer().eos_token_id]))
    return examples


def sample_responses(
    student: PreTrainedModel, prompts: list[list[int]], **sampling: float
) -> list[Example]:
    inputs = load_tokenizer().pad({"input_ids": prompts}, return_tensors="pt")
    eos_id = load_tokenizer().eos_token_id
    ids = student.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=32, **sampling)
    responses = ids[:, inputs["input_ids"].shape[1] :].tolist()
    trimmed = (r[: r.index(eos_id) + 1] if eos_id in r else r for r in responses)
    return list(zip(prompts, trimmed, strict=True))


def compute_log_probs(scorer: PreTrainedModel, batch: list[Example]) -> torch.Tensor:
    """Return the log-probabilities of the response tokens, with 0 at other positions."""
    ids = pad_sequence([torch.tensor(prompt + response) for prompt, response in batch], True)
    is_response = pad_sequence([torch.tensor([0] * len(p) + [1] * len(r)) for p, r in batch], True)
    log_probs = scorer(ids[:, :-1]).logits[..., : len(load_tokenizer())].log_softmax(-1)
    return log_probs.gather(2, ids[:, 1:, None])[..., 0] * is_response[:, 1:]


def iterate_offline_losses(student: PreTrainedModel, is_hpd: bool) -> Iterator[torch.Tensor]:
    examples = [x for name in DOMAINS for x in read_examples("distil", name)]
    teacher, vocab_size = load_trial_model("teacher"), len(load_tokenizer())
    while True:
        for indices in torch.randperm(len(examples)).split(30):
            batch = [examples[index] for index in indices]
            if is_hpd:
                total = compute_microbatch_loss(student, teacher, batch, vocab_size, True)[0]
            else:
                total = -compute_log_probs(student, batch).sum()
            yield total / sum(len(response) for _, response in batch)


def iterate_mopd_losses(student: PreTrainedModel) -> Iterator[torch.Tensor]:
    teachers = {name: load_trial_model(f"specialists/domain={name}") for name in DOMAINS}
    prompts = [(name, prompt) for name in DOMAINS for prompt, _ in read_examples("prompts", name)]
    while True:
        domains, batch_prompts = zip(*random.sample(prompts, 16) * 4, strict=True)
        sampled = sample_responses(student, list(batch_prompts), temperature=1.0)
        total = torch.zeros(())
        for name in set(domains):
            batch = [x for domain, x in zip(domains, sampled, strict=True) if domain == name]
            log_q = compute_log_probs(student, batch)
            lengths = torch.tensor([len(response) for _, response in batch])
            with torch.no_grad():
                advantage = compute_log_probs(teachers[name], batch) - log_q
            total -= ((advantage * log_q).sum(1) / lengths).sum()
        yield total / len(sampled)


def train(losses: Losses, steps: int, learning_rate: float) -> PreTrainedModel:
    student, warmup = load_trial_model("base"), round(0.03 * steps)
    optimizer = torch.optim.AdamW(
        {"params": [w for w in student.parameters() if w.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    )
    for step, loss in zip(range(steps), losses(student), strict=False):
        decayed = 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup))
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * min((step + 1) / warmup, decayed)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return student


def measure_accuracy(student: PreTrainedModel, domain: str) -> float:
    def extract_answer(example: Example) -> str:
        return load_tokenizer().decode(example[1], skip_special_tokens=True).partition("####")[2]

    test = read_examples("test", domain)
    sampled = sample_responses(student, [prompt for prompt, _ in test], temperature=0.7, top_p=0.95)
    pairs = zip(sampled, test, strict=True)
    return 100 * sum(extract_answer(a) == extract_answer(b) for a, b in pairs) / len(test)


METHODS: dict[str, tuple[Losses, int, float]] = {
    "sft": (functools.partial(iterate_offline_losses, is_hpd=False), 400, 0.003),
    "hpd": (functools.partial(iterate_offline_losses, is_hpd=True), 400, 0.003),
    "mopd": (iterate_mopd_losses, 150, 0.001),
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, settings in METHODS.items():
        for seed in 1, 2, 3:
            random.seed(seed)
            torch.manual_seed(seed)
            student = train(*settings)
            scores = [measure_accuracy(student, domain) for domain in DOMAINS]
            print(f"{name}, seed {seed}: {sum(scores) / 3:.1f}%, by domain {scores}", flush=True)


if __name__ == "__main__":
    main()
