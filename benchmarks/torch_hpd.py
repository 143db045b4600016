"""The peer: HPD in PyTorch and `transformers`. Prints one JSON line per step.

Its loss is dense, as the HPD authors' is: computed at every position, then masked. With
`--replies-only` it skips the prompts' logits like jaxdistill, which is faster. Both modes use fused
AdamW, SDPA attention, no checkpointing, and each step's examples sorted by length. On a GPU the
teacher is in bfloat16, and the student computes in it, with float32 weights.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from benchmarks.torch_matmul import select_fastest_matmul

Example = tuple[list[int], list[int]]  # prompt and response

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPUTE_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def compute_hpd_loss(
    student_logits: torch.Tensor, teacher_logits: torch.Tensor, expert: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the loss of Algorithm 1 and the negative log-likelihood, at each position."""
    log_q_all, log_p_all = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    sampled = torch.multinomial(log_q_all.detach().exp(), 1)[:, 0]
    pair = torch.stack([expert, sampled], dim=1)
    log_q, log_p = log_q_all.gather(1, pair), log_p_all.gather(1, pair)
    with torch.no_grad():
        k, k_sampled = (log_q.exp() * (log_p - log_q)).unbind(1)
        p = log_p[:, 0].exp()
        weight = torch.where(k < 0, k, torch.where((k > 0) & (k_sampled < 0), 2 * p + k, p + k))
        weight_sampled = torch.where((sampled != expert) & (k_sampled < 0), k_sampled, 0)
    return -(weight * log_q[:, 0] + weight_sampled * log_q[:, 1]), -log_q[:, 0].detach()


def compute_microbatch_loss(
    student: PreTrainedModel,
    teacher: PreTrainedModel,
    examples: list[Example],
    vocab_size: int,
    replies_only: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    length = max(len(prompt) + len(response) for prompt, response in examples)
    ids = torch.zeros(len(examples), length, dtype=torch.long)
    is_response = torch.zeros_like(ids, dtype=torch.bool)
    for row, (prompt, response) in enumerate(examples):
        ids[row, : len(prompt) + len(response)] = torch.tensor(prompt + response)
        is_response[row, len(prompt) : len(prompt) + len(response)] = True
    logit_count = length - (min(len(prompt) for prompt, _ in examples) if replies_only else 1)
    ids, loss_mask = ids.to(DEVICE), is_response[:, -logit_count:].to(DEVICE)

    def select_rows(by_position: torch.Tensor) -> torch.Tensor:
        return by_position[loss_mask] if replies_only else by_position.flatten(0, 1)

    # Padding is on the right, where causal attention ignores it without a mask.
    inputs = {"input_ids": ids[:, :-1], "logits_to_keep": logit_count, "use_cache": False}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        with torch.no_grad():
            teacher_logits = select_rows(teacher(**inputs).logits)[:, :vocab_size]
        student_logits = select_rows(student(**inputs).logits)[:, :vocab_size]
        loss, nll = compute_hpd_loss(
            student_logits, teacher_logits, select_rows(ids[:, -logit_count:])
        )
    return (loss * select_rows(loss_mask)).sum(), (nll * select_rows(loss_mask)).sum()


def read_examples(data: Path, tokenizer: PreTrainedTokenizerFast) -> list[Example]:
    examples = []
    for row in map(json.loads, data.read_text(encoding="utf-8").splitlines()):
        user = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(user, add_generation_prompt=True)["input_ids"]
        response = tokenizer.encode(row["answer"], add_special_tokens=False)
        examples.append((prompt, [*response, tokenizer.eos_token_id]))
    return examples


def load_model(name: str, dtype: torch.dtype, is_random: bool) -> PreTrainedModel:
    options = {"dtype": dtype, "attn_implementation": "sdpa"}
    if not is_random:
        return AutoModelForCausalLM.from_pretrained(name, **options).to(DEVICE)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--student", required=True)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--microbatch", type=int, required=True)
    for flag in "--replies-only", "--random", "--checkpointing":
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args()
    select_fastest_matmul()

    tokenizer = PreTrainedTokenizerFast.from_pretrained(arguments.student)
    examples, vocab_size = read_examples(arguments.data, tokenizer), len(tokenizer)
    student = load_model(arguments.student, torch.float32, arguments.random).train()
    teacher = load_model(arguments.teacher, COMPUTE_DTYPE, arguments.random)
    if arguments.checkpointing:
        student.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-5, weight_decay=0, fused=True)
    for first in range(0, len(examples), arguments.batch_size):
        started = time.perf_counter()
        batch = examples[first : first + arguments.batch_size]
        batch.sort(key=lambda example: sum(map(len, example)))
        loss_token_count, nll = sum(len(response) for _, response in batch), 0.0
        for start in range(0, len(batch), arguments.microbatch):
            microbatch = batch[start : start + arguments.microbatch]
            loss, microbatch_nll = compute_microbatch_loss(
                student, teacher, microbatch, vocab_size, arguments.replies_only
            )
            (loss / loss_token_count).backward()
            nll += microbatch_nll / loss_token_count
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        line = {
            "tokens": loss_token_count + sum(len(prompt) for prompt, _ in batch),
            "nll": float(nll),  # waits for the device
            "step_seconds": time.perf_counter() - started,
        }
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
