"""Removes a reasoning model's chain of thought from its completion."""

# Each opening tag and its closing tag, as DeepSeek-R1, Magistral and EXAONE Deep write them.
REASONING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<thought>": "</thought>",
    "<thinking>": "</thinking>",
}


def strip_reasoning(completion: str, open_tag: str = "") -> str:
    """Return the text after the reasoning, or "" if the reasoning is never closed.

    `open_tag` is the tag that the prompt left open, if any.
    """
    text = open_tag + completion
    # The rarer tags count only at the start, since a response may quote them.
    opening = next((tag for tag in REASONING_TAGS if text.lstrip().startswith(tag)), "<think>")
    _, closing, response = text.rpartition(REASONING_TAGS[opening])
    if opening in response:
        return ""
    return response.lstrip("\n") if closing else response


def find_open_tag(prompt: str, probe_prompt: str) -> str:
    """Return the reasoning tag that `prompt` leaves open for the completion, or "".

    `probe_prompt` is the chat template's prompt for a question without tags. It shows any text that
    the template writes after the tag, so that a tag in a user's message is not mistaken for it.
    """
    for opening, closing in REASONING_TAGS.items():
        _, tag, prefill = probe_prompt.rpartition(opening)
        is_prefilled = tag and closing not in prefill and prompt.endswith(tag + prefill)
        if is_prefilled or prompt.rstrip().endswith(opening):
            return opening
    return ""
