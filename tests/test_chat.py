import io

import hypothesis
import pytest
import sentencepiece
from hypothesis import strategies as st

from jaxdistill.data.messages import Message
from jaxdistill.models.source import ModelSource
from jaxdistill.models.tokenizer import load_tokenizer
from jaxdistill.utils.errors import UserError
from tests.builders import (
    CHATML,
    SPECIAL,
    decode_targets,
    encode,
    make_chat_format,
    make_echo_rows,
    make_tokenizer,
)

CHAT = make_chat_format()
TEXT = st.lists(st.sampled_from([*SPECIAL, "\U0010ffff", "\n", " ", "red", "蒸", "{{ x }}"]))


def test_end_token_is_in_the_loss_when_it_is_also_the_padding_token():
    chat = make_chat_format(make_tokenizer(eos_token="<|im_end|>", pad_token="<|im_end|>"))
    example = encode(chat, "one", "two", "three", "red")
    assert len(example) == 1
    assert decode_targets(chat, example) == ["two<|im_end|>", "red<|im_end|>"]


def test_prompt_ids_match_generation_when_tokens_would_merge_at_the_boundary():
    tokenizer = make_tokenizer("{{ bos_token }}" + CHATML, bos_token=SPECIAL[0], add_bos_token=True)
    assert tokenizer.encode("red")[0] == 0
    question = [{"role": "user", "content": "one"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    # Encoded together, the newlines on both sides of the boundary would merge.
    assert tokenizer.encode(tokenizer.decode(prompt[1:]) + "\n")[: len(prompt)] != prompt
    [(ids, is_response)] = encode(chat := make_chat_format(tokenizer), "one", "\n")
    assert list(ids[~is_response]) == prompt
    assert list(ids).count(0) == 1
    assert decode_targets(chat, [(ids, is_response)]) == ["\n<|im_end|>"]


@hypothesis.given(TEXT.map("".join), TEXT.map("".join))
def test_control_tokens_in_the_data_are_encoded_as_plain_text(question, answer):
    [(ids, is_response)] = encode(CHAT, question, answer)
    assert [token for token in ids if token < len(SPECIAL)] == [1, 2, 1, 2]
    assert CHAT.tokenizer.decode(ids[is_response]) == answer + "<|im_end|>"
    assert question in CHAT.tokenizer.decode(ids[~is_response])


def test_non_special_end_token_after_a_newline_is_detected():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}### Instruction:\n{{ m.content }}\n"
        "{% else %}### Response:\n{{ m.content }}\n<|EOT|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}### Response:{% endif %}"
    )
    chat = make_chat_format(make_tokenizer(template, added=["<|EOT|>"]))
    example = encode(chat, "one <|EOT|>", "two")
    assert decode_targets(chat, example) == ["\ntwo\n<|EOT|>"]
    assert list(example[0].ids).count(chat.end_of_turn) == 1


def test_template_without_an_end_token_uses_the_eos_token():
    chat = make_chat_format(make_tokenizer("{% for m in messages %}{{ m.content }}\n{% endfor %}"))
    assert decode_targets(chat, encode(chat, "one", "two")) == ["two<|endoftext|>"]


def test_tokenizer_truncation_and_padding_settings_are_ignored():
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=50)
    chat = make_chat_format(tokenizer)
    assert decode_targets(chat, encode(chat, "one", "two cat dog")) == ["two cat dog<|im_end|>"]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sentencepiece_model_matches_the_sentencepiece_library(tmp_path, kind):
    texts = [row["prompt"] for row in make_echo_rows(200)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=(model := io.BytesIO()),
        model_type=kind,
        vocab_size=290,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    tokenizer = load_tokenizer(ModelSource("directory", None, tmp_path))
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}"
        "{{ '\n' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    [(ids, _)] = encode(make_chat_format(tokenizer), texts[0], texts[1])
    assert list(ids) == processor.encode(f"{texts[0]}\n{texts[1]}", add_eos=True)

    # As in Mistral's template, where the space belongs to the response's first token.
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content + '[/INST]' if m.role == 'user' "
        "else ' ' + m.content + eos_token }}{% endfor %}"
    )
    [(ids, is_response)] = encode(chat := make_chat_format(tokenizer), texts[0], texts[1])
    assert list(ids) == processor.encode(f"{texts[0]}[/INST] {texts[1]}", add_eos=True)
    assert chat.decode(ids[is_response], [chat.end_of_turn]) == texts[1]


def test_system_message_or_variable_that_the_template_ignores_is_rejected():
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(UserError, match="omit the system turn"):
        make_chat_format(make_tokenizer(template)).render_turns([Message("system", "up")])
    with pytest.raises(UserError, match=r"never reads data\.template_args\.think"):
        make_chat_format(think=True)
    with pytest.raises(UserError, match="write true or false"):
        make_chat_format(make_tokenizer(CHATML + "{{ think }}"), think="no")


@pytest.mark.parametrize(
    ("template", "message"),
    [("{% for %}", "template fails"), ("{{ messages[0].content }}", "omits the assistant")],
)
def test_invalid_template_is_rejected(template, message):
    with pytest.raises(UserError, match=message):
        make_chat_format(make_tokenizer(template))
