"""Rewrites Unicode, Markdown and LaTeX spellings of an answer in one notation."""

import re
import unicodedata

from jaxdistill.rewards.markers import find_closing_brace

FUNCTION_NAMES = r"sqrt|pi|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|csc|log|ln|exp"

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("·⋅∙", r" \cdot ")
    | {"\u00d7": r" \times ", "÷": r" \div ", "\u2044": "/", "\u2019": "'", "。": "."}
    | {"π": r"\pi ", "∞": r"\infty ", "±": r" \pm ", "≈": r" \approx ", "√": " sqrt"}
    | {"≤": r" \le ", "≥": r" \ge ", "≠": r" \ne ", "\u222a": r" \cup ", "∈": r" \in "}
)
_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf|tt)|mbox|boxed|fbox|boldsymbol|bm"
    r"|underline|num|si)\s*\{"
)
_ALIGNMENT = re.compile(
    r"\\begin\{((?:align|aligned|equation)\*?)\}((?:(?!\\begin\{\1\}).)*?)\\end\{\1\}", re.DOTALL
)
_UNIT_TEXT = r"\{(\\(?:text|mathrm)\{ ?[A-Za-z]+\}(?:\^\{?\d\}?)?)\}"
_UNIT_FRACTION = re.compile(rf"\\[dt]?frac{_UNIT_TEXT}{_UNIT_TEXT}(?=[\s$.]*$)")
_LEADING_DOLLAR = re.compile(r"(?<![\\\d}])\$(?= ?-?\.?\d)")
_DELIMITER = re.compile(r"(?<!\\)\$")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<!\\)\\[][()]|`|\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?", ""),
        (r"\\!\s*|\\(?:displaystyle|rm|bf)(?![A-Za-z])", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"(?<=\d)\{,\}(?!\d{2,3}\{,\}|\d{3})", "."),  # a decimal comma
        (r"\{([,:.])\}", r"\1"),
        (r"(?<=\d), (?=0\d\d(?!\d))", ","),  # from `1,\,000`
        (r"\\%", "%"),
        (r"\\varnothing", r"\\emptyset"),
        (r"\^\s*\{\s*(?:\\circ|°)\s*\}|\^\s*(?:\\circ|°)|\\(?:text)?degree", "°"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\mu\s*(?=(?:m|g|s|L|l|A|F|C|V|J|W|N|T|mol)\b)", " μ"),
        (r"\\Omega\b", "Ω"),
        (r"\\(?:text)?euro\b", "€"),
        (r"\\pounds\b", "£"),
        (r"\s+", " "),
        (r"(?<![\w.])(\d+) ?h ?(\d+) ?m(?![A-Za-z]) ?", r"\1 h \2 min "),
        (r"(?<![\w.])(\d+) ?m(?:in)? ?(\d+) ?s\b", r"\1 min \2 sec"),
        (r" ?\( ?or ([^()]+)\)", r" or \1"),
        (r"\b(?:np|math)\.(?=[a-z])", ""),  # as in Minerva's references
        (r"(?<=\d)\\?/ ?(?=[A-Za-z]{3})(?!sqrt|sin|cos|tan|log|exp)(?=[a-z]*[aeiou])", " per "),
        (r"= ?\{([^{},]*(?:\{[^{}]*\})*)\}", r"= \1"),
        (r"""^[\s*_"“]+|[\s*_"”,;]+$""", ""),
        (r"(?<!\.)\.\.?$", ""),  # a full stop, but not an ellipsis
        (r"""[\s*_"”]+$|(?<=\d)\*\*(?= [A-Za-z])""", ""),
        (r"\*\*", "^"),
        (r"\^ ?([-+]?\d+(?:\.\d+)?)", r"^{\1}"),
        (r"\\?sqrt ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
        (r"(?<![\\A-Za-z])sqrt ?(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        (rf"(?<![\\A-Za-z])({FUNCTION_NAMES})(?![A-Za-z]| [a-z]{{2}})", r"\\\1"),
        (r"(?i)(?<![\\A-Za-z])inf(?:inity)?\b", r"\\infty"),
    ]
]


def normalize_notation(text: str) -> str:
    r"""Remove delimiters, fonts and spacing. A dollar sign that denotes currency becomes `\$`."""
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", text.replace("º", "°"))
    text = _SUBSCRIPTS.sub(lambda match: f"_{{{match[0]}}}", text)
    text = _VULGAR_FRACTION.sub(lambda match: f" {match[0]}", text)
    text = unicodedata.normalize("NFKC", text.replace("˚", "°")).translate(_SYMBOLS)
    if len(_DELIMITER.findall(text)) % 2:
        text = _LEADING_DOLLAR.sub(r"\\$", text, count=1)
    text = _UNIT_FRACTION.sub(r" \1/\2", re.sub(r"\\(?:text)?color\{\w+\}", "", text))
    text = _remove_wrappers(_DELIMITER.sub("", remove_alignment(text)))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.strip()
    is_group = text[:1] == "{" and find_closing_brace(text, 1) == len(text) - 1
    return text[1:-1].strip() if is_group and len(split_list(text[1:-1])) == 1 else text


def remove_alignment(text: str) -> str:
    """Join the lines of each `align` environment into one chain of equations."""
    return _ALIGNMENT.sub(lambda match: " ".join(re.sub(r"&|\\\\", " ", match[2]).split()), text)


def _remove_wrappers(text: str) -> str:
    position = 0
    while match := _WRAPPER.search(text, position):
        if (end := find_closing_brace(text, match.end())) is None:
            break
        before, content, position = text[: match.start()], text[match.end() : end], match.start()
        if before.endswith(("^", "_")):
            content = f"{{{content}}}"
        elif content[:1].isalpha() and not before.endswith(("{", "(", "/")):
            content = f" {content}"  # so that `5\text{m}` differs from the product `5m`
        text = before + content + text[end + 1 :]
    return text


def split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at each match of the pattern `separator` that is outside all brackets."""
    parts, start, depth = [], 0, 0
    for match in re.finditer(rf"(?P<separator>{separator})|[][(){{}}]", text):
        if match["separator"] is None:
            depth += 1 if match[0] in "([{" else -1
        elif depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def split_list(text: str) -> list[str]:
    """Split at commas, semicolons, "and" and "or", but not at a thousands separator."""
    return split_top_level(text, r"\.?,? (?:and|or) |\.?;|\.?(?<![\d\\]),|,(?!\d{3}(?!\d))")
