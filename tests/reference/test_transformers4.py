"""Exports load identically in `transformers` 4.57, which `make test-reference` installs, and 5."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import tokenizers
import transformers

from jaxdistill import api
from jaxdistill.models.metadata import update_json
from tests import builders
from tests.reference import load_export
from tests.reference.test_parity import YARN, save_random_model
from tests.reference.test_templates import TEMPLATE_DIRECTORY
from tests.store_run import STORED_RUNS

SYSTEM_PROMPT = 'It\'s \\boxed{}, {{ not }} "Jinja" %}\n蒸馏'
EXPORT_NAMES = "smollm2", "qwen2", "qwen3-yarn", "gemma3", "mistral", "stored"


def build_tokenizers():
    """Return a tokenizer for each family, with the settings that distinguish the real one."""
    qwen3_template = (TEMPLATE_DIRECTORY / "qwen3.jinja").read_text(encoding="utf-8")
    bpe = json.loads(builders.make_tokenizer().backend_tokenizer.to_str())["model"]
    qwen2 = transformers.Qwen2Tokenizer(
        vocab=bpe["vocab"],
        merges=list(map(tuple, bpe["merges"])),
        extra_special_tokens=["<|im_start|>", "<|im_end|>"],
        chat_template=builders.CHATML,
    )
    prefixing = builders.make_tokenizer()
    prefixing.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(True)
    return {
        "qwen2": qwen2,
        "qwen3-yarn": builders.make_tokenizer(
            qwen3_template, added=["<think>", "</think>"], extra_special_tokens=["<|im_start|>"]
        ),
        "gemma3": builders.make_tokenizer(
            special=(*builders.SPECIAL, "<bos>", "<start_of_image>"),
            bos_token="<bos>",
            add_bos_token=True,
            extra_special_tokens={"boi_token": "<start_of_image>"},
        ),
        "mistral": prefixing,
    }


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Map each name to the directories of the original tokenizer and of the export."""
    root = tmp_path_factory.mktemp("exports")
    data = {"train": str(builders.write_jsonl(root / "train.jsonl", builders.make_echo_rows(2)))}
    for family, tokenizer in build_tokenizers().items():
        save_random_model(root / family, family)
        tokenizer.save_pretrained(root / family)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["tokenizer*", "special_tokens_map.json"],
            local_dir=root / "smollm2",
        )
    smollm2 = transformers.PreTrainedTokenizerFast.from_pretrained(root / "smollm2")
    builders.write_model(root / "smollm2", smollm2, vocab_size=len(smollm2))

    directories = {}
    for name in EXPORT_NAMES[:-1]:
        prompting = {"template_args": {"enable_thinking": False}, "system_prompt": SYSTEM_PROMPT}
        config = api.Config(
            output_dir=str(root / f"{name}-run"),
            student={"model": str(root / name)},
            objective={"name": "sft"},
            data=data | (prompting if name == "qwen3-yarn" else {}),
            train={"steps": 1, "batch_size": 2},
        )
        directories[name] = root / name, api.train(config).model_dir

    stored = shutil.copytree(STORED_RUNS / "format-1", root / "stored")
    # That release stored this list for SmolLM2's and Qwen's tokenizers.
    update_json(stored / "run/student/tokenizer_config.json", extra_special_tokens=["<|im_start|>"])
    return directories | {"stored": (stored / "base", api.export(stored / "run"))}


@pytest.fixture(scope="module")
def version4(exports):
    """Map each name to what `transformers` 4 reads from its export."""
    paths = {name: str(export) for name, (_, export) in exports.items()}
    environment = {"PYTHONPATH": os.environ["JAXDISTILL_TEST_TRANSFORMERS4"], "USE_TORCH": "0"}
    process = subprocess.run(
        [sys.executable, load_export.__file__, *paths.values()],
        env=os.environ | environment | {"HF_HUB_OFFLINE": "1", "USE_FLAX": "0"},
        capture_output=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr.decode()
    output = json.loads(process.stdout)
    assert output["version"].startswith("4.57.")
    return {name: output["exports"][path] for name, path in paths.items()}


@pytest.mark.parametrize("name", EXPORT_NAMES)
def test_both_versions_encode_as_the_original_tokenizer(exports, version4, name):
    original, export = exports[name]
    loaded = version4[name]["tokenizer"]
    assert loaded == load_export.describe_export(export)["tokenizer"]
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(original)(load_export.TEXT)
    assert loaded["encoding"] == {key: expected[key] for key in ("input_ids", "attention_mask")}


def test_the_default_prompt_is_the_trained_one(exports, version4):
    original = transformers.AutoTokenizer.from_pretrained(exports["qwen3-yarn"][0])
    expected = original.apply_chat_template(
        [{"role": "system", "content": SYSTEM_PROMPT}, *load_export.CONVERSATION],
        add_generation_prompt=True,
        tokenize=False,
        enable_thinking=False,
    )
    assert expected.endswith("<think>\n\n</think>\n\n")
    assert version4["qwen3-yarn"]["tokenizer"]["prompt"] == expected


def test_both_versions_read_the_rope_settings(exports, version4):
    assert version4["qwen3-yarn"]["rope"]["rope_scaling"] == YARN
    assert version4["gemma3"]["rope"] == {
        "rope_theta": 1e6,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    for original, export in exports["qwen3-yarn"], exports["gemma3"]:
        expected = transformers.AutoConfig.from_pretrained(original).rope_parameters
        assert transformers.AutoConfig.from_pretrained(export).rope_parameters == expected
