"""Tools as a user would write them, named in tests by import path."""

import time
import zlib

from tests.builders import WORDS


def look(key: str) -> str:
    """Gives the word that is filed under a key.

    Args:
        key: A word.
    """
    return WORDS[zlib.crc32(key.encode()) % len(WORDS)]


def repeat(text: str, times: int = 1, pause: float = 0) -> list[str]:
    """Repeats a text.

    Args:
        text: What to repeat.
        times: How often.
        pause: Seconds to wait first.
    """
    time.sleep(pause)
    return [text] * times


def undescribed(text):
    return text
