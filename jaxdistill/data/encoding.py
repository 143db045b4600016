"""Converts text to token ids, such that text in the data never becomes a control token."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tokenizers import Tokenizer

_ESCAPE = "\U0010ffff"  # a noncharacter, which `escape` also escapes


class Encoder:
    def __init__(self, tokenizer: Tokenizer, control: Collection[str], markup: Collection[str]):
        """`control` tokens delimit turns; `markup` tokens, like <tool_call>, parts of a turn."""
        self._tokenizer, self._literal_tokenizer = map(_copy_tokenizer, [tokenizer] * 2)
        self._literal_tokenizer.add_special_tokens([*control, *markup])
        self._literal_tokenizer.encode_special_tokens = True
        self._control_pattern = _compile_alternation(control)
        self._markup_pattern = _compile_alternation([*control, *markup])

    def escape(self, text: str) -> str:
        """Escape the control tokens in `text`, so that `encode` treats them as plain text."""
        return self._control_pattern.sub(_escape_match, text)

    def escape_markup[T](self, value: T) -> T:
        """Escape control and markup tokens in every string nested in `value`."""
        escaped: Any = value
        if isinstance(value, str):
            escaped = self._markup_pattern.sub(_escape_match, value)
        elif isinstance(value, dict):
            escaped = dict(map(self.escape_markup, value.items()))
        elif isinstance(value, list | tuple):
            escaped = getattr(value, "_make", type(value))(map(self.escape_markup, value))
        return escaped

    def encode(self, texts: Sequence[str], is_continuation: bool = False) -> list[list[int]]:
        """Encode texts that start a sequence or, if `is_continuation`, that follow other text."""
        encoded = _encode_texts(self._tokenizer, texts, is_continuation)
        return [
            self._encode_escaped(text, is_continuation) if _ESCAPE in text else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def _encode_escaped(self, text: str, is_continuation: bool) -> list[int]:
        first, *rest = text.split(_ESCAPE)
        [ids] = _encode_texts(self._tokenizer, [first], is_continuation)
        tokens = [bytes.fromhex(digits).decode() for digits in rest[::2]]
        literals = _encode_texts(self._literal_tokenizer, tokens, is_continuation=True)
        gaps = _encode_texts(self._tokenizer, rest[1::2], is_continuation=True)
        for literal_ids, gap_ids in zip(literals, gaps, strict=True):
            ids += literal_ids + gap_ids
        return ids


def _compile_alternation(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted([*tokens, _ESCAPE], key=len, reverse=True))))


def _escape_match(match: re.Match[str]) -> str:
    return _ESCAPE + match[0].encode().hex() + _ESCAPE


def _copy_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    # A tokenizer.json can contain settings that would truncate or pad every text.
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.no_truncation()
    copy.no_padding()
    return copy


def _encode_texts(
    tokenizer: Tokenizer, texts: Sequence[str], is_continuation: bool
) -> list[list[int]]:
    if not is_continuation:
        encodings = tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]
    # SentencePiece adds a space before the first word; a leading newline absorbs it. If the
    # newline merges into the text, the tokenizer is byte-level and adds no space.
    prefix, *encoded = _encode_texts(tokenizer, ["\n" + text for text in ("", *texts)], False)
    start = len(prefix)
    return [
        ids[start:] if ids[:start] == prefix else _encode_texts(tokenizer, [text], False)[0]
        for text, ids in zip(texts, encoded, strict=True)
    ]
