"""Finds the letter of the option that a response chooses."""

import re
import unicodedata

from jaxdistill.rewards import markers

_DECORATION = re.compile(
    r"\\(?:boxed|text[a-z]*|math[a-z]+|mbox|bf|rm|left|right|[][(),;!])|[{}*$`\"“”]|(?a:\b_+|_+\b)"
)
_CANDIDATE = re.compile(
    r"\s*(?i:(?:the )?(?:option|choice|letter)\s*)?"
    r"(?P<opening>[(\[<'\u2018]+ ?)?(?P<letter>[A-Za-z])"
    r"(?(opening) ?[)\]>'\u2019]+|(?![A-Za-z0-9_'\u2019]))"
)
# What follows a letter that is an article, a pronoun, an abbreviation or a variable.
_WORD_CONTEXT = re.compile(r" +(?!(?:because|since|as|is|and|or)\b)[\w(]")
_SYMBOL_CONTEXT = re.compile(r"\.[A-Za-z]\.|-[a-z]| ?[=+^<>]|/[A-Za-z]{2}")
_ALTERNATIVE = re.compile(
    r"[.)]?\s*\(?(?:(?:[,/&;]|or\b|and\b|maybe\b|perhaps\b|possibly\b)\s*)+"
    r"|(?<!\))\s+(?=[A-Z]\)?(?: |$))|\s*(?=\([A-Z]\)(?:[ (]|$))|-(?=[A-Z]\b(?!-))"
    # Each option with its text, but no explanation that dismisses another option.
    r"|(?:[.):]|(?<=\))) (?:(?!\b[A-Z]\b|\bnot\b|n't|\bthan\b)[^\n.,]){1,80}?"
    r" or (?=\(?[A-Z]\)|[A-Z]\. \S)"
)
_OPTION_LIST = re.compile(r"\(?A[.):].*\n\s*\(?B[.):]")
_VERDICT = re.compile(
    r"(?:(?i:option|choice) \(?([A-Za-z])\)?|\(([A-Za-z])\)|\b([A-Z])) is (?:the )?"
    r"(?:correct|right|best|answer)\b"
)
_MENTION = re.compile(r"(?<![\w)])\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b")
_NEGATION = re.compile(r"(?i)\b(?:not|wrong|incorrect|false|except|eliminate|rule)\b|n't\b")


def read_option(text: str) -> str | None:
    """Return the letter that `text` consists of, in any brackets or markup."""
    plain = _remove_decoration(text)
    match = _CANDIDATE.match(plain)
    return match["letter"].upper() if match and not plain[match.end() :].strip(".):") else None


def extract_option(response: str) -> str | None:
    """Return the chosen letter in upper case, or None if there is none or more than one."""
    response = markers.select_answer_element(response)
    boxes, text = markers.find_boxes(response), _remove_decoration(response)
    spans = [
        _remove_decoration(" or ".join(markers.list_final_boxes(response, boxes))),
        _remove_decoration(markers.find_final_line(response) or ""),
        *markers.list_statements(text),
        *markers.list_statements(text, markers.OPTION_STATEMENT),
    ]
    for span in spans:
        if (letters := _read_leading_letters(span)) and not _OPTION_LIST.match(span):
            return _get_only(letters)
    if verdicts := list(_VERDICT.finditer(text)):
        return _get_only({"".join(match.groups("")).upper() for match in verdicts})
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    labels = [_read_leading_letters(line) if _is_labeled(line) else set() for line in lines]
    if lines and read_option(lines[-1]) and not any(map(read_option, lines[:-1])):
        return read_option(lines[-1])
    if labels and labels[0]:  # several labels are the list of options, repeated
        return _get_only(set().union(*labels))
    mentioned = {"".join(match) for match in _MENTION.findall(text)}
    return None if _NEGATION.search(text) else _get_only(mentioned)


def _remove_decoration(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("\\ ", " ")
    return _DECORATION.sub("", text).strip()


def _is_labeled(line: str) -> bool:
    match = _CANDIDATE.match(line)
    return bool(match and (match["opening"] or line[match.end() :][:1] in ".):"))


def _read_leading_letters(text: str) -> set[str]:
    """Return the letter that starts `text`, and any that are listed as its alternatives."""
    letters, position = set[str](), 0
    while match := _CANDIDATE.match(text, position):
        letter, position = match["letter"], match.end()
        is_word = (letter in "AI" or letter.islower()) and _WORD_CONTEXT.match(text, position)
        if not match["opening"] and (is_word or _SYMBOL_CONTEXT.match(text, position)):
            break
        if letters and text.startswith((" is ", " are "), position):  # a remark on another option
            break
        letters.add(letter.upper())
        separator = _ALTERNATIVE.match(text, position)
        if not separator or "\n" in separator[0]:
            break
        position = separator.end()
    return letters


def _get_only(letters: set[str]) -> str | None:
    return letters.pop() if len(letters) == 1 else None
