"""TRL's trainers as peers. Prints one JSON line per step.

They get float32, fused AdamW, SDPA attention and no gradient checkpointing. Those that generate
have a KV cache, and sample a step's completions in one batch.
"""

import json
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import peft
import torch
import transformers
import trl
from datasets import Dataset

from benchmarks import harness
from benchmarks.torch_matmul import select_fastest_matmul

_COMMON_SETTINGS = {
    "num_train_epochs": 1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "learning_rate": 1e-5,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class StepPrinter(transformers.TrainerCallback):
    def __init__(self, batch_size: int):
        self.batch_size = batch_size
        self.tokens_before = 0
        self.started = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" not in logs:  # the summary at the end of training
            return
        # TRL logs the mean completion length, and the cumulative token count.
        line = {
            "reply_tokens": round(logs.get("completions/mean_length", 0) * self.batch_size),
            "tokens": round(logs["num_tokens"]) - self.tokens_before,
            "loss": logs["loss"],
            "step_seconds": time.perf_counter() - self.started,
        }
        self.tokens_before += line["tokens"]
        print(json.dumps(line), flush=True)


def _load_model(name: str) -> Any:
    options = {"dtype": torch.float32, "attn_implementation": "sdpa"}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def _wrap_text(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _get_sampling_args(options: Namespace) -> dict[str, Any]:
    return {
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "max_completion_length": options.max_new_tokens,
        "generation_kwargs": {"use_cache": True},  # `Trainer` turns it off in the model's config
        "cache_implementation": "static" if options.static_cache else None,
        "shuffle_dataset": False,
    }


def build_distillation(options: Namespace, rows: harness.Lines, settings: dict[str, Any]) -> Any:
    """Exact reverse KL over the whole vocabulary. The trainer samples one completion per row."""
    prompts = [
        {"prompt": _wrap_text("user", r["question"])} for r in rows for _ in range(options.rollouts)
    ]
    config = trl.DistillationConfig(beta=1.0, **_get_sampling_args(options), **settings)
    return trl.DistillationTrainer, config, prompts, {"teacher_model": _load_model(options.teacher)}


def build_grpo(options: Namespace, rows: harness.Lines, settings: dict[str, Any]) -> Any:
    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [harness.score_brevity(messages[0]["content"], {}) for messages in completions]

    prompts = [{"prompt": _wrap_text("user", row["question"])} for row in rows]
    config = trl.GRPOConfig(
        num_generations=options.rollouts, **_get_sampling_args(options), **settings
    )
    return trl.GRPOTrainer, config, prompts, {"reward_funcs": reward}


def build_dpo(options: Namespace, rows: harness.Lines, settings: dict[str, Any]) -> Any:
    config = trl.DPOConfig(max_length=None, train_sampling_strategy="sequential", **settings)
    return trl.DPOTrainer, config, rows, {"ref_model": _load_model(options.student)}


def build_lora(options: Namespace, rows: harness.Lines, settings: dict[str, Any]) -> Any:
    examples = [
        {
            "prompt": _wrap_text("user", row["question"]),
            "completion": _wrap_text("assistant", row["answer"]),
        }
        for row in rows
    ]
    rank = harness.LORA_RANK
    adapters = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    config = trl.SFTConfig(max_length=None, train_sampling_strategy="sequential", **settings)
    return trl.SFTTrainer, config, examples, {"peft_config": adapters}


def main() -> None:
    jobs = {
        "distillation": build_distillation,
        "grpo": build_grpo,
        "dpo": build_dpo,
        "lora": build_lora,
    }
    parser = harness.build_parser(__doc__, "a JSONL file of whole steps")
    parser.add_argument("--job", choices=jobs, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--microbatch", type=int, required=True)
    parser.add_argument("--rollouts", type=int, default=1)
    parser.add_argument("--max-new-tokens", type=int)
    parser.add_argument("--static-cache", action="store_true", help="preallocate the KV cache")
    options = parser.parse_args()
    select_fastest_matmul()

    sequences = options.batch_size * options.rollouts
    if sequences % options.microbatch:
        parser.error(f"--microbatch must divide the {sequences} sequences of a step")
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or TRL reports each run
    side = "left" if options.max_new_tokens else "right"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        options.student, padding_side=side
    )
    with tempfile.TemporaryDirectory() as output_dir:
        settings = _COMMON_SETTINGS | {
            "output_dir": output_dir,
            "per_device_train_batch_size": options.microbatch,
            "gradient_accumulation_steps": sequences // options.microbatch,
        }
        trainer_class, config, rows, trainer_args = jobs[options.job](
            options, harness.read_lines(Path(options.data)), settings
        )
        trainer = trainer_class(
            model=_load_model(options.student),
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[StepPrinter(sequences)],
            **trainer_args,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
