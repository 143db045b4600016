"""Loads tokenizers, and checks that two models share one."""

import weakref
from collections.abc import Iterable

from transformers import PreTrainedTokenizerFast

from jaxdistill.config.common import ModelConfig
from jaxdistill.models.source import ModelSource
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.utils.errors import UserError, format_key

Tokenizer = PreTrainedTokenizerFast

_IMAGE_TOKEN = "<image_soft_token>"
_PROBE_TEXT = "The same words,  CamelCase and 12345.6\n\n\tdef f(x): return x**2  # naïve 蒸馏 it's"
_VOCABULARIES = weakref.WeakKeyDictionary[Tokenizer, dict[str, int]]()


def _find_tokenizer_file(source: ModelSource) -> str | None:
    return next(filter(source.has_file, ("tokenizer.json", "tokenizer.model")), None)


def load_tokenizer(source: ModelSource) -> Tokenizer:
    if not (file := _find_tokenizer_file(source)):
        raise UserError(f"{source.name} has no tokenizer.json or tokenizer.model")
    source.require_file(file)
    try:
        # AutoTokenizer's model-specific classes override parts of tokenizer.json, such as
        # SmolLM2's digit splitting. This class loads the file unchanged.
        return Tokenizer.from_pretrained(source.directory)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise UserError(f"cannot read the tokenizer of {source.name}: {error}") from error


def resolve_tokenizer(
    config: ModelConfig, source: ModelSource, inputs: ResolvedInputs
) -> tuple[Tokenizer | None, dict[str, int] | None]:
    """Return the tokenizer to use, and the vocabulary that the weights were trained with."""
    is_pretrained = config.init == "pretrained"
    if not config.tokenizer:
        if not (is_pretrained or _find_tokenizer_file(source)):
            return None, None  # random weights can use another model's tokenizer
        original = load_tokenizer(source)
        return original, get_vocabulary(original) if is_pretrained else None
    replacement = load_tokenizer(ModelSource.resolve(config.tokenizer, None, inputs))
    if not (is_pretrained and _find_tokenizer_file(source)):
        return replacement, None
    original = load_tokenizer(source)
    changed = get_vocabulary(original).items() - get_vocabulary(replacement).items()
    if changed := changed - original.get_added_vocab().items():  # only added tokens may change
        token, index = min(changed, key=lambda item: item[1])
        raise UserError(f"must keep {token!r} as token {index}, which the model was trained with")
    return replacement, get_vocabulary(original)


def get_vocabulary(tokenizer: Tokenizer) -> dict[str, int]:
    """Cached, because `get_vocab` takes 0.3 s for 150,000 tokens. Do not modify the result."""
    if tokenizer not in _VOCABULARIES:
        _VOCABULARIES[tokenizer] = tokenizer.get_vocab()
    return _VOCABULARIES[tokenizer]


def get_vocabulary_size(tokenizer: Tokenizer) -> int:
    """Exclude Gemma 3's final image token, for which its small models have no embedding."""
    return max(i for token, i in get_vocabulary(tokenizer).items() if token != _IMAGE_TOKEN) + 1


def check_compatible(student: Tokenizer, teacher: Tokenizer) -> None:
    """Require equal tokenizers, except that one may have extra added tokens at its end."""
    prefix = "student and teacher must share a tokenizer, but"
    student_ids, teacher_ids = get_vocabulary(student), get_vocabulary(teacher)
    differing = student_ids.items() ^ teacher_ids.items()
    ordinary = differing - student.get_added_vocab().items() - teacher.get_added_vocab().items()
    is_extension = differing <= student_ids.items() or differing <= teacher_ids.items()
    if ordinary or not is_extension:
        token, _ = min(ordinary or differing, key=lambda item: item[::-1])
        advice = (
            ". Only added tokens differ: to use the teacher's tokens and chat template for both "
            f"models, set {format_key('student.tokenizer')} to the teacher's name"
        )
        raise UserError(
            f"{prefix} token {token!r} is {student_ids.get(token, 'missing')} for the student and "
            f"{teacher_ids.get(token, 'missing')} for the teacher{'' if ordinary else advice}"
        )
    student_tokens, teacher_tokens = student.tokenize(_PROBE_TEXT), teacher.tokenize(_PROBE_TEXT)
    for left, right in zip(student_tokens, teacher_tokens, strict=False):
        if left != right:
            raise UserError(f"{prefix} they split text differently: {left!r} against {right!r}")


def share_added_tokens(tokenizers: Iterable[Tokenizer], row_count: int) -> None:
    """Extend compatible `tokenizers` to the largest of them that fits `row_count` embeddings."""
    fitting = [tokenizer for tokenizer in tokenizers if get_vocabulary_size(tokenizer) <= row_count]
    largest = max(fitting, key=len)
    for tokenizer in fitting:
        vocabulary = get_vocabulary(tokenizer)
        for token_id, token in sorted(largest.added_tokens_decoder.items()):
            if token.content not in vocabulary:
                tokenizer.backend_tokenizer.add_tokens([token])
                _VOCABULARIES.pop(tokenizer, None)
                if tokenizer.backend_tokenizer.token_to_id(token.content) != token_id:
                    raise UserError(f"the tokenizers' ids have a gap before {token.content!r}")
