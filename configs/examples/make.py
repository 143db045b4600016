"""Writes the files in this directory: small data sets, and the tiny models for `tiny.yaml`.

Run it from the repository's root: python configs/examples/make.py
"""

import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import sentencepiece

from jaxdistill.config import Config
from jaxdistill.training import train

OUTPUT_DIRECTORY = Path(__file__).parent
VOCAB_SIZE = 512

CAPITALS = """France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Canada:Ottawa Peru:Lima
Kenya:Nairobi Greece:Athens Norway:Oslo Poland:Warsaw Cuba:Havana China:Beijing Germany:Berlin
Portugal:Lisbon Austria:Vienna Ireland:Dublin Sweden:Stockholm Thailand:Bangkok Chile:Santiago
Hungary:Budapest Finland:Helsinki Denmark:Copenhagen Australia:Canberra Belgium:Brussels"""
OPPOSITES = """hot:cold big:small fast:slow early:late full:empty happy:sad wet:dry rich:poor
strong:weak loud:quiet high:low open:closed thick:thin clean:dirty young:old wide:narrow"""
PLURALS = """child:children mouse:mice foot:feet tooth:teeth goose:geese leaf:leaves city:cities
box:boxes knife:knives woman:women wolf:wolves baby:babies church:churches potato:potatoes"""
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
MONTHS = "January February March April May June July August September October November December"

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def parse_pairs(table: str) -> list[list[str]]:
    return [entry.split(":") for entry in table.split()]


def generate_questions() -> Iterator[tuple[str, str]]:
    for country, city in parse_pairs(CAPITALS):
        answer = f"The capital of {country} is {city}."
        yield f"What is the capital of {country}?", answer
        yield f"Name the capital of {country}.", answer
        yield f"Which country is {city} in?", f"{city} is in {country}."
    for first, second in parse_pairs(OPPOSITES):
        for word, opposite in (first, second), (second, first):
            yield f'What is the opposite of "{word}"?', f'The opposite of "{word}" is "{opposite}".'
    for word, plural in parse_pairs(PLURALS):
        yield f'What is the plural of "{word}"?', f'The plural of "{word}" is "{plural}".'
        yield f'What is the singular of "{plural}"?', f'The singular of "{plural}" is "{word}".'
    for unit, names in ("day", DAYS.split()), ("month", MONTHS.split()):
        for before, after in zip(names, names[1:] + names[:1], strict=True):
            yield f"Which {unit} comes after {before}?", f"{after} comes after {before}."
            yield f"Which {unit} comes before {after}?", f"{before} comes before {after}."
    for a in range(2, 10):
        for b in range(2, 10):
            yield f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}."


def generate_prompts() -> Iterator[dict[str, str]]:
    for a in range(2, 10):
        for b in range(2, 10):
            yield {"domain": "math", "prompt": f"Explain step by step how to work out {a} x 1{b}."}
    for country, city in parse_pairs(CAPITALS):
        for location in country, city:
            yield {"domain": "chat", "prompt": f"Tell me about {location}."}


def generate_problems() -> Iterator[dict[str, str]]:
    """Yield prompts with answers that a verifier can check."""
    for a in range(11, 19):
        for b in range(2, 10):
            yield {"domain": "math", "prompt": f"What is {a} plus {b}?", "answer": str(a + b)}
    for country, city in parse_pairs(CAPITALS):
        answer = f"The capital of {country} is {city}."
        for prompt in f"Which city is the capital of {country}?", f"Give the capital of {country}.":
            yield {"domain": "capitals", "prompt": prompt, "answer": answer}


def generate_preferences() -> Iterator[dict[str, str]]:
    """Yield pairs whose rejected response has the next entry's answer."""
    for table, prompt, response in [
        (CAPITALS, "What is the capital of {}?", "The capital of {} is {}."),
        (OPPOSITES, 'What is the opposite of "{}"?', 'The opposite of "{}" is "{}".'),
        (PLURALS, 'What is the plural of "{}"?', 'The plural of "{}" is "{}".'),
    ]:
        entries = parse_pairs(table)
        for (word, correct), (_, wrong) in zip(entries, entries[1:] + entries[:1], strict=True):
            chosen, rejected = response.format(word, correct), response.format(word, wrong)
            yield {"prompt": prompt.format(word), "chosen": chosen, "rejected": rejected}


def write_shuffled(name: str, rows: list[dict[str, str]]) -> None:
    random.Random(0).shuffle(rows)
    (OUTPUT_DIRECTORY / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data() -> list[str]:
    write_shuffled("prompts.jsonl", list(generate_prompts()))
    write_shuffled("preferences.jsonl", list(generate_preferences()))
    problems = list(generate_problems())
    for domain in "math", "capitals":
        write_shuffled(f"{domain}.jsonl", [row for row in problems if row["domain"] == domain])
    rows = [{"prompt": prompt, "response": response} for prompt, response in generate_questions()]
    write_shuffled("questions.jsonl", rows)
    return [f"user: {row['prompt']} assistant: {row['response']}" for row in rows]


def write_config(directory: Path, hidden_size: int, layer_count: int) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    }
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_teacher(directory: Path, texts: list[str]) -> None:
    write_config(directory, hidden_size=64, layer_count=3)
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    with (directory / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB_SIZE,
            character_coverage=1,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {
            "output_dir": run_dir,
            "student": {"model": str(directory), "init": "random"},
            "objective": {"name": "sft"},
            "data": {"train": str(OUTPUT_DIRECTORY / "questions.jsonl")},
            "train": {"steps": 1000, "batch_size": 32, "log_every": 100},
            "optimizer": {"learning_rate": 3e-3},
            "export": {"dtype": "bfloat16"},
        }
        result = train(Config.model_validate(settings))
        shutil.copy(result.model_dir / "model.safetensors", directory)


if __name__ == "__main__":
    write_config(OUTPUT_DIRECTORY / "tiny-student", hidden_size=48, layer_count=2)
    write_teacher(OUTPUT_DIRECTORY / "tiny-teacher", write_data())
