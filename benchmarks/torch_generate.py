"""The peer for generation: `generate` of `transformers`. Prints one JSON line.

It gets float32, SDPA attention, a KV cache, and prompts sorted by length so that a batch has little
padding. It samples at temperature 1 from the whole distribution unless a flag says otherwise.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from benchmarks.torch_matmul import select_fastest_matmul


def read_prompts(data: Path, tokenizer: PreTrainedTokenizerFast) -> list[list[int]]:
    prompts = []
    for row in map(json.loads, data.read_text(encoding="utf-8").splitlines()):
        user = [{"role": "user", "content": row["question"]}]
        prompts.append(tokenizer.apply_chat_template(user, add_generation_prompt=True)["input_ids"])
    return prompts


def count_tokens(responses: torch.Tensor, stop_ids: int | list[int]) -> int:
    """Count each sequence's tokens through its first stop token, which may be the pad token."""
    is_stop = torch.isin(responses, torch.tensor(stop_ids)).long()
    earlier_stops = is_stop.cumsum(1) - is_stop
    return int((earlier_stops == 0).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--static-cache", action="store_true", help="preallocate the KV cache")
    decoding = parser.add_mutually_exclusive_group()
    decoding.add_argument("--greedy", action="store_true")
    decoding.add_argument("--top-p", type=float, default=1.0)
    arguments = parser.parse_args()
    select_fastest_matmul()

    tokenizer = PreTrainedTokenizerFast.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = sorted(read_prompts(arguments.data, tokenizer), key=len)
    batches = [
        tokenizer.pad(
            {"input_ids": prompts[first : first + arguments.batch_size]}, return_tensors="pt"
        )
        for first in range(0, len(prompts), arguments.batch_size)
    ]
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, attn_implementation="sdpa"
    )
    stop_ids = model.generation_config.eos_token_id or tokenizer.eos_token_id
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": arguments.top_p}
    # Replace the whole config, so that none of the checkpoint's own sampling settings applies.
    model.generation_config = GenerationConfig(
        eos_token_id=stop_ids,
        pad_token_id=tokenizer.pad_token_id,
        use_cache=True,
        cache_implementation="static" if arguments.static_cache else None,
        **({"do_sample": False} if arguments.greedy else sampling),
    )

    with torch.inference_mode():
        model.generate(**{name: rows[:2] for name, rows in batches[0].items()}, max_new_tokens=2)
        torch.manual_seed(0)
        started = time.perf_counter()
        responses = []
        for batch in batches:
            ids = model.generate(**batch, max_new_tokens=arguments.max_new_tokens)
            responses.append(ids[:, batch["input_ids"].shape[1] :])
        seconds = time.perf_counter() - started
    line = {
        "prompt_tokens": sum(map(len, prompts)),
        "reply_tokens": sum(count_tokens(batch, stop_ids) for batch in responses),
        "seconds": seconds,
    }
    print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
