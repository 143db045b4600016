"""Finds the final answer in a response or in a reference solution."""

import functools
import re

from jaxdistill.rewards import markers
from jaxdistill.rewards.math import prose
from jaxdistill.rewards.math.comparison import are_equivalent, is_quantity
from jaxdistill.rewards.math.datetimes import parse_moment
from jaxdistill.rewards.math.notation import normalize_notation, remove_alignment, split_list
from jaxdistill.rewards.math.units import split_quantity
from jaxdistill.rewards.math.words import count_words, is_phrase
from jaxdistill.rewards.options import extract_option, read_option

_MAX_BOX_GAP = 70
_MAX_ANSWER_LENGTH = 5000
_MAX_STATEMENT_COUNT = 20
_BOX_SEPARATOR = re.compile(r"(?:[\s$,;]|\\[][(),;]|\\q?quad|\\text|[{}]|and|or|\w(?:_\w)? ?=)*")
_ANSWER_LINE = re.compile(r"(?i)\n\**(?:final )?answer:(.{1,100})\s*\Z")  # as DAPO's prompt asks
_DERIVATION = re.compile(r"First(?:ly)?, |\**Step 1\b|1\. .*\n\s*2\. ")
_BOLD_CONCLUSION = re.compile(r"\w \*\*([^*\n\d]*\d[^*\n]*)\*\*([^*=\n]*)\Z")
_COPULA = re.compile(r"\b(?:is|are|was|were|be|equals|[Ii]t's):? ")
_CLAUSE_END = re.compile(r"[,;:(]| (?:because|since|as|-) ")
_LEADING_VERDICT = re.compile(r"(?i)\W*(yes|no|true|false)\**(?:[.,;:!\n]| -|$)")


@functools.lru_cache(maxsize=1024)
def extract_reference(answer: str) -> str | None:
    """`answer` is the value itself, or a solution that ends in it."""
    text = markers.select_answer_element(answer).strip()
    if boxes := markers.find_boxes(text):
        return _join_boxes(text, boxes, _BOX_SEPARATOR)
    if line := markers.find_final_line(text):
        return line
    is_sentence = _COPULA.search(text) or markers.list_statements(text) or "\n" in text
    if (is_sentence or text.endswith(".")) and not _is_value(text):
        return _extract_value(text, "") or text
    return text if normalize_notation(text) else None


def extract_answer(response: str, reference: str) -> str | None:
    """Return the last box, or else `#### ANSWER`, the stated answer, or the last value."""
    reference, text = normalize_notation(reference), markers.select_answer_element(response)
    if re.fullmatch(r"[A-Z]|\([A-Za-z]\)", reference) and (letter := extract_option(text)):
        return letter
    if boxes := markers.find_boxes(text):
        answer = boxes[-1].content
        if not _is_list(reference):
            answer = _find_correction(text, boxes[-1]) or _join_alternatives(text, boxes)
        elif not _is_list(normalize_notation(answer)):
            answer = _join_boxes(text, boxes, re.compile(r"(?s).{0,9}|.*(?:[,;]|\band\b|\bor\b).*"))
        return _remove_label(answer, reference) if len(answer) <= _MAX_ANSWER_LENGTH else None
    line = markers.find_final_line(text)
    if is_phrase(reference) and not is_quantity(reference):
        return _extract_phrase(line or text.strip(), reference)
    found = (line and _extract_value(line, reference)) or _extract_value(text.strip(), reference)
    return found.removesuffix(".") if found and len(found) <= _MAX_ANSWER_LENGTH else None


def _is_list(text: str) -> bool:
    if is_quantity(text) or parse_moment(text):
        return False
    return len(split_list(text)) > 1 or r"\pm" in text or text.startswith(r"\{")


def _is_value(text: str) -> bool:
    """Return whether all of `text` is one answer, with no prose around it."""
    if len(text) > _MAX_ANSWER_LENGTH or ("\n" in text and r"\begin" not in text):
        return False
    plain = normalize_notation(text)
    if is_quantity(plain) or parse_moment(plain):
        return True
    has_prose = count_words(split_quantity(plain).value) or re.search(r"\. |^[A-Z]: ", plain)
    return bool(plain) and not has_prose


def _join_boxes(text: str, boxes: list[markers.Box], separator: re.Pattern[str]) -> str:
    """Return the last boxes as a list, as far back as only `separator` is between them."""
    contents = markers.list_final_boxes(
        text, boxes, lambda gap: len(gap) <= _MAX_BOX_GAP and separator.fullmatch(gap)
    )
    return ", ".join(contents)


def _join_alternatives(text: str, boxes: list[markers.Box]) -> str:
    """Join the last boxes with "or", omitting an option's letter that accompanies its value."""
    contents = markers.list_final_boxes(text, boxes)
    return " or ".join([content for content in contents if not read_option(content)] or contents)


def _find_correction(text: str, box: markers.Box) -> str | None:
    """Return the number in a last line `Answer: ...` that contradicts the number in `box`."""
    line = _ANSWER_LINE.search(text, box.end)
    if not line or not all(is_quantity(normalize_notation(x)) for x in (line[1], box.content)):
        return None
    stated, boxed = map(normalize_notation, (line[1], box.content))
    has_other_unit = split_quantity(stated).unit != split_quantity(boxed).unit
    return None if has_other_unit or are_equivalent(f"{boxed} or {stated}", boxed) else stated


def _remove_label(answer: str, reference: str) -> str:
    r"""Reduce `\text{The total is } 18` to its value, if it has exactly one."""
    plain = normalize_notation(answer)
    if is_phrase(reference) and not is_quantity(reference):
        return next(iter(markers.list_statements(plain)), answer)
    if _is_value(answer) or (count_words(reference) and not _is_value(reference)):
        return answer
    values = prose.find_values(plain, _is_list(reference))
    is_qualified = re.search(r"\b(?:or|not|least|most)\b", plain) or not count_words(plain)
    return values[0].text if len(values) == 1 and not is_qualified else answer


def _extract_value(text: str, reference: str) -> str | None:
    if _is_value(text := remove_alignment(text)):
        return text
    joins_lists, statements = _is_list(reference), _list_statements(text)
    is_free_text = count_words(reference) and not _is_value(reference)  # such as "Route 66"
    sentences = [prose.take_sentence(statement) for statement in statements]
    for statement, sentence in zip(statements, sentences, strict=True):
        if is_free_text or _is_value(sentence):
            return sentence
        values = prose.find_values(statement, joins_lists)
        if values and values[0].token_index == 0:
            return values[0].text
        if is_quantity(normalize_notation(clause := _CLAUSE_END.split(sentence)[0])):
            return clause
    if is_free_text:
        return text
    # A number in words counts only as the predicate of the last sentence.
    predicate = _COPULA.split(text := text[-_MAX_ANSWER_LENGTH:])[-1]
    if not re.search(r"\d", predicate) and is_quantity(normalize_notation(predicate)):
        return predicate
    for passage in [*sentences[:1], text]:
        bold = _BOLD_CONCLUSION.search(passage)  # as in "pays **$64** for 16 glasses"
        if bold and not _COPULA.search(bold[2]) and not re.search(r"\b(?:or|and)\b|\. ", bold[2]):
            passage = passage[: bold.start(2)]
        if candidates := [value.text for value in prose.find_values(passage, joins_lists)]:
            kind = _classify_value(reference)
            same_kind = (x for x in candidates[::-1] if _classify_value(x) == kind)
            return next(same_kind, candidates[-1])
    return None


def _list_statements(text: str) -> list[str]:
    """Return the last stated answers, without an "Answer:" that only heads a derivation."""
    statements = markers.list_statements(text)[:_MAX_STATEMENT_COUNT]
    return [x[:_MAX_ANSWER_LENGTH] for x in statements if not _DERIVATION.match(x)]


def _classify_value(text: str) -> str:
    if moment := parse_moment(plain := normalize_notation(text)):
        return "date" if moment.date else "time"
    return "variable" if re.fullmatch(r"[A-Za-z]{1,3}", plain) else "expression"


def _extract_phrase(text: str, reference: str) -> str | None:
    statements = _list_statements(text)
    is_verdict = _LEADING_VERDICT.fullmatch(reference)
    if not statements and is_verdict and (verdict := _LEADING_VERDICT.match(text)):
        is_alone = not _LEADING_VERDICT.match(text, verdict.end())
        return verdict[1] if is_alone else None
    phrase = statements[0] if statements else text.rpartition("\n")[2]
    if ". " not in reference:
        phrase = prose.take_sentence(phrase) if statements else phrase.rpartition(". ")[2]
    if not _COPULA.search(reference) and not statements:
        phrase = _COPULA.split(phrase)[-1]
    if statements and not _CLAUSE_END.search(reference) and " or " not in phrase:
        phrase = _CLAUSE_END.split(normalize_notation(phrase))[0]
    return phrase.strip().removesuffix(".")[:_MAX_ANSWER_LENGTH]
