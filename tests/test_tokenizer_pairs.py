"""Students and teachers whose tokenizers differ only in added tokens."""

import json

import pytest
from transformers import AutoTokenizer

from jaxdistill import api
from jaxdistill.models.metadata import update_json
from jaxdistill.utils.errors import UserError
from tests.builders import CHATML, SPECIAL, encode, make_job, make_tokenizer, write_model

THINK_TOKENS = "<think>", "</think>"
TOKEN_COUNT = len(make_tokenizer())


@pytest.fixture
def extended_model(tmp_path):
    """A model with two extra added tokens, as Qwen3 has beside Qwen2.5."""
    return write_model(tmp_path / "extended", make_tokenizer(added=THINK_TOKENS))


def test_student_gains_the_teachers_added_tokens(configure, extended_model, tmp_path, capsys):
    student = write_model(tmp_path / "student", make_tokenizer(CHATML + "{# student #}"))
    update_json(student / "generation_config.json", suppress_tokens=[5, *range(TOKEN_COUNT, 320)])
    settings = f"student.model={student}", f"teacher.model={extended_model}", "train.steps=1"
    export = api.train(configure(*settings, "data.eval=null")).model_dir
    assert "'<think>' uses an untrained embedding" in " ".join(capsys.readouterr().out.split())
    exported, expected = map(AutoTokenizer.from_pretrained, [export, extended_model])
    assert exported.encode("<think>up</think>") == expected.encode("<think>up</think>")
    assert exported.added_tokens_decoder == expected.added_tokens_decoder
    assert exported.chat_template.endswith("{# student #}")
    suppressed = json.loads((export / "generation_config.json").read_bytes())["suppress_tokens"]
    assert suppressed == [5, *range(TOKEN_COUNT + 2, 320)]


def test_teacher_needs_embeddings_for_student_added_tokens(configure, extended_model, tmp_path):
    job = make_job(configure(f"student.model={extended_model}"))
    assert job.train_step.head.vocab_size == TOKEN_COUNT + 2
    unpadded = write_model(tmp_path / "unpadded", make_tokenizer(), vocab_size=TOKEN_COUNT)
    with pytest.raises(UserError, match=rf"teacher\.model: vocab_size is {TOKEN_COUNT}"):
        make_job(configure(f"student.model={extended_model}", f"teacher.model={unpadded}"))


def test_added_tokens_without_student_embeddings_are_omitted(configure, extended_model, tmp_path):
    unpadded = write_model(tmp_path / "unpadded", make_tokenizer(), vocab_size=TOKEN_COUNT)
    job = make_job(configure(f"student.model={unpadded}", f"teacher.model={extended_model}"))
    [(ids, _)] = encode(job.models.chat, "up", "<think>")
    assert ids.max() < job.train_step.head.vocab_size == TOKEN_COUNT
    [notice] = job.models.teachers[None].list_notices(job.models.chat.tokenizer)
    assert "'<think>' is omitted" in notice


def test_renamed_tokens_require_an_explicit_tokenizer(configure, fixture_directory, tmp_path):
    """As DeepSeek-R1-Distill-Qwen does, the teacher gives an end token's id another meaning."""
    tokenizer = make_tokenizer(None, special=(SPECIAL[0], "<|stop|>", "<|end|>"))
    student = write_model(tmp_path / "student", tokenizer, eos_token_id=[0, 1])
    with pytest.raises(UserError, match=r"Only added tokens differ: .* set student\.tokenizer"):
        make_job(configure(f"student.model={student}"))
    job = make_job(
        configure(f"student.model={student}", f"student.tokenizer={fixture_directory}/teacher")
    )
    assert job.models.chat.tokenizer.convert_ids_to_tokens(job.models.stop_token_ids) == [
        "<|im_end|>",
        "<|endoftext|>",
    ]
    [notice] = job.models.student.list_notices(job.models.chat.tokenizer)
    assert "'<|stop|>' is read as '<|im_start|>', '<|end|>' is read as '<|im_end|>'" in notice


def test_ordinary_tokens_may_not_differ(configure, fixture_directory, tmp_path):
    shifted = write_model(tmp_path / "shifted", make_tokenizer(special=(*SPECIAL, "<|pad|>")))
    with pytest.raises(UserError, match=r"share a tokenizer, but token '!' .* for the teacher$"):
        make_job(configure(f"student.model={shifted}"))
    with pytest.raises(UserError, match=r"student\.tokenizer: .* '!' as token 4"):
        make_job(
            configure(f"student.model={shifted}", f"student.tokenizer={fixture_directory}/teacher")
        )
