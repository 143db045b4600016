"""Renders each turn of a long conversation from its first and latest messages only.

Rendering each turn's whole history takes quadratic time. A message leaves the window only if that
deletes its text and changes nothing else, and the last turn is compared with a full rendering.
"""

import itertools
import operator
from collections.abc import Callable, Iterator

from jaxdistill.data.messages import Message, Turn
from jaxdistill.utils.errors import UserError

_MAX_WINDOW_LENGTH, _MIN_WINDOW_LENGTH = 24, 6  # in messages

RenderTurn = Callable[[list[Message], int], Turn]  # from some messages, and the last one's index


class WindowMismatchError(Exception):
    """The template depends on messages outside the window, so each turn needs its whole history."""


def render_in_window(messages: list[Message], render_turn: RenderTurn) -> Iterator[Turn]:
    """Yield a turn for each response. All are invalid if `WindowMismatchError` follows."""
    assistant_indices = [i for i, message in enumerate(messages) if message.role == "assistant"]
    response_indices = [i for i in assistant_indices if messages[i].is_response]
    if not response_indices:
        return
    # Messages from `head_length` to `start` are omitted. Both are an assistant's, so that the roles
    # still alternate. A prompt's `window_prefix` is then replaced by `full_prefix`.
    start = head_length = assistant_indices[0]
    window_prefix = full_prefix = ""

    def render_window(start: int, index: int) -> Turn:
        try:
            return render_turn(messages[:head_length] + messages[start : index + 1], index)
        except UserError as error:
            raise WindowMismatchError from error

    for index in response_indices:
        turn = render_window(start, index)
        if not turn.prompt.startswith(window_prefix):
            raise WindowMismatchError
        turn = turn._replace(prompt=full_prefix + turn.prompt[len(window_prefix) :])
        if index == response_indices[-1]:
            if start > head_length and turn != render_window(head_length, index):
                raise WindowMismatchError
        elif index - start > _MAX_WINDOW_LENGTH:
            next_start = max(i for i in assistant_indices if i <= index - _MIN_WINDOW_LENGTH)
            shorter = render_window(next_start, index)
            matches = map(operator.eq, shorter.prompt, turn.prompt)
            split = sum(itertools.takewhile(bool, matches))
            head, tail = shorter.prompt[:split], shorter.prompt[split:]
            if shorter.response == turn.response and turn.prompt.endswith(tail, split):
                start, window_prefix, full_prefix = next_start, head, turn.prompt.removesuffix(tail)
        yield turn
