"""Writes the inputs of `reproduction.yaml`: three synthetic tasks, a tokenizer and two configs.

Run it from the repository's root: python configs/small/make.py
"""

import itertools
import json
import random
import string
from pathlib import Path

import sentencepiece

from jaxdistill.utils.files import write_lines, write_text

OUTPUT_DIRECTORY = Path("runs/small-tasks")
# The problem count per domain. The splits are disjoint.
SPLITS = {"test": 400, "validation": 100, "distil": 400, "prompts": 2000, "pretrain": 10_000}
SHAPES = {"teacher": (96, 3), "student": (48, 2)}  # hidden size, layer count
VOCAB_SIZE = 128
LETTERS = string.ascii_lowercase[:10]
TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}{% endif %}"
)

# The prompt, the alternative solutions, and the answer.
Problem = tuple[str, list[str], str]


def join_words(*items: object) -> str:
    return " ".join(map(str, items))


def make_add_problem(rng: random.Random) -> Problem:
    """A sum of digits, accumulated forwards or backwards."""
    digits = rng.choices(range(1, 7), k=rng.randint(4, 6))

    def format_partial_sums(order: list[int]) -> str:
        totals = list(itertools.accumulate(order))[1:]
        steps = (
            join_words("+", digit, "=", total)
            for digit, total in zip(order[1:], totals, strict=True)
        )
        return join_words(order[0], *steps)

    solutions = [
        join_words("forwards", format_partial_sums(digits)),
        join_words("backwards", format_partial_sums(digits[::-1])),
    ]
    return join_words("add", *digits), solutions, str(sum(digits))


def make_sort_problem(rng: random.Random) -> Problem:
    """Sorted letters, directly or via the reverse order."""
    letters = rng.choices(LETTERS, k=rng.randint(6, 9))
    answer = join_words(*sorted(letters))
    solutions = [
        join_words("forwards", answer),
        join_words("backwards", *sorted(letters, reverse=True)),
    ]
    return join_words("sort", *letters), solutions, answer


def make_shift_problem(rng: random.Random) -> Problem:
    """A Caesar cipher, applied forwards or backwards."""
    letters, offset = rng.choices(LETTERS, k=rng.randint(3, 5)), rng.randint(1, 3)
    shifted = [LETTERS[(LETTERS.index(letter) + offset) % len(LETTERS)] for letter in letters]
    steps = [join_words(old, "=", new) for old, new in zip(letters, shifted, strict=True)]
    solutions = [join_words("forwards", *steps), join_words("backwards", *steps[::-1])]
    return join_words("shift", offset, *letters), solutions, join_words(*shifted)


TASKS = {"add": make_add_problem, "sort": make_sort_problem, "shift": make_shift_problem}


def generate_rows(domain: str, count: int) -> list[dict[str, str]]:
    rng, by_prompt = random.Random(domain), {}
    while len(by_prompt) < count:
        prompt, solutions, answer = TASKS[domain](rng)
        response = join_words(
            rng.choice(["so", "well", "going", "now"]), rng.choice(solutions), "####", answer
        )
        by_prompt[prompt] = {"domain": domain, "prompt": prompt, "response": response}
    return rng.sample(list(by_prompt.values()), count)


def write_tasks(directory: Path, splits: dict[str, int]) -> list[str]:
    """Write the splits, and return the texts for training the tokenizer."""
    texts = []
    for domain in TASKS:
        remaining = generate_rows(domain, sum(splits.values()))
        for split, count in splits.items():
            rows, remaining = remaining[:count], remaining[count:]
            if split == "pretrain":
                texts += [row[column] for row in rows for column in ("prompt", "response")]
            write_lines(directory / f"{split}-{domain}.jsonl", rows)
    return texts


def write_models(directory: Path, texts: list[str]) -> None:
    for name, (hidden_size, layer_count) in SHAPES.items():
        write_text(directory / name / "chat_template.jinja", TEMPLATE)
        with (directory / name / "tokenizer.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(texts),
                model_writer=file,
                model_type="bpe",
                vocab_size=VOCAB_SIZE,
                hard_vocab_limit=False,
                character_coverage=1,
                normalization_rule_name="identity",
                minloglevel=2,
            )
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": VOCAB_SIZE,
            "hidden_size": hidden_size,
            "intermediate_size": 3 * hidden_size,
            "num_hidden_layers": layer_count,
            "num_attention_heads": 4,
            "tie_word_embeddings": True,
            "initializer_range": hidden_size**-0.5,
            "rope_theta": 100,
        }
        write_text(directory / name / "config.json", json.dumps(config, indent=2))


if __name__ == "__main__":
    write_models(OUTPUT_DIRECTORY, write_tasks(OUTPUT_DIRECTORY, SPLITS))
