"""The built-in rewards that compare a response's final answer with the row's reference answer."""

import operator
import reprlib
from collections.abc import Callable
from typing import NamedTuple

from jaxdistill.rewards import markers
from jaxdistill.rewards.math.comparison import are_equivalent
from jaxdistill.rewards.math.extraction import extract_answer, extract_reference
from jaxdistill.rewards.options import extract_option, read_option
from jaxdistill.rewards.reasoning import strip_reasoning
from jaxdistill.utils.errors import UserError


class Verifier(NamedTuple):
    """Extraction may use the reference's type, such as a date or a list, but never its value."""

    extract_reference: Callable[[str], str | None]
    extract: Callable[[str, str], str | None]  # from a response without reasoning, and a reference
    compare: Callable[[str, str], bool]  # an extracted answer and a reference
    expected: str = "a final answer"

    def read_reference(self, answer: str) -> str:
        if not (reference := self.extract_reference(strip_reasoning(answer))):
            raise UserError(f"expected {self.expected} in the answer {reprlib.repr(answer)}")
        return reference


def _extract_text(text: str, _reference: str = "") -> str:
    text = markers.select_answer_element(text)
    return markers.find_final_line(text) or text.strip()


VERIFIERS = {
    "exact": Verifier(_extract_text, _extract_text, operator.eq),
    "math": Verifier(extract_reference, extract_answer, are_equivalent),
    "choice": Verifier(
        lambda answer: read_option(answer) or extract_option(answer),
        lambda response, _: extract_option(response),
        operator.eq,
        "an option's letter",
    ),
}
