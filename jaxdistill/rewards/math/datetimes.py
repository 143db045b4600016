"""Reads dates and times of day, which an algebra parser would read as arithmetic."""

import datetime
import re
from typing import NamedTuple

from jaxdistill.rewards.math.numbers import parse_number

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)}|sept|{'|'.join(name[:3] for name in _MONTHS)})\b\.?"
_DAY = r"(?P<day>\d\d?)(?: ?(?:st|nd|rd|th|\^\{ ?(?:st|nd|rd|th)\}))?"
_YEAR = r"(?P<year>\d{4})"
_WEEKDAY = r"(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\.?,? )?"
_DATE_FORMATS = [
    *(rf"{_YEAR}{mark}(?P<month>\d\d?){mark}(?P<day>\d\d?)" for mark in ("-", "/", r"\.")),
    rf"{_YEAR} ?年 ?(?P<month>\d\d?) ?月 ?(?P<day>\d\d?) ?日",
    # With slashes or hyphens the month comes first, unless that is no date; with dots, the day.
    *(rf"(?P<month>\d\d?){mark}(?P<day>\d\d?){mark}{_YEAR}" for mark in ("/", "-")),
    *(rf"(?P<day>\d\d?){mark}(?P<month>\d\d?){mark}{_YEAR}" for mark in ("/", "-", r"\.")),
    r"(?P<month>\d\d?)/(?P<day>\d\d?)/(?P<year>\d\d)",
    r"(?P<day>\d\d?)/(?P<month>\d\d?)/(?P<year>\d\d)",
    rf"{_DAY}-{_MONTH}-(?P<year>\d{{4}}|\d\d)",
    rf"{_YEAR},?[ -]{_MONTH}[ -]{_DAY}",
    rf"{_MONTH} (?:the )?{_DAY}(?:(?: ?, ?| ){_YEAR})?",
    rf"(?:the )?{_DAY} (?:of )?{_MONTH}(?:,? {_YEAR})?",
    rf"{_MONTH},? (?:of )?{_YEAR}",
]
_MERIDIEM = r" ?(?P<meridiem>[ap])\.? ?m\b\.?"
_DAY_PART = r" (?:in the|at) (?P<day_part>morning|afternoon|evening|night)"
_CLOCK = r"(?P<hour>\d\d?) ?: ?(?P<minute>\d\d)(?::(?P<second>\d\d))?"
_HOUR = r"(?P<hour>\d\d?|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)"
_TIME_FORMATS = [
    r"(?:12(?::00)? )?(?P<name>noon|midday|midnight)",
    rf"{_CLOCK}(?:{_MERIDIEM}|{_DAY_PART}| h(?:ours|rs)?\b)?",
    rf"(?P<offset>half past|quarter past|quarter to) {_HOUR}(?:{_MERIDIEM}|{_DAY_PART})?",
    rf"{_HOUR} o'clock(?:{_MERIDIEM}|{_DAY_PART})?",
    rf"{_HOUR}(?:\.(?P<minute>\d\d))?(?:{_MERIDIEM}|{_DAY_PART})",
    r"(?P<hour>\d\d)h(?P<minute>\d\d)",
]
_OFFSET_MINUTES = {"half past": 30, "quarter past": 15, "quarter to": -15}


def _join_formats(formats: list[str]) -> str:
    return "(?:" + re.sub(r"\(\?P<\w+>", "(?:", "|".join(formats)) + ")"


_TIME = _join_formats(_TIME_FORMATS)
_DATE_AND_TIME = re.compile(rf"(?i){_WEEKDAY}(.+?)(?:(?:T|,? (?:at )?)({_TIME})Z?)?")
# Finds candidates in prose, for `parse_moment` to confirm.
MOMENT_PATTERN = (
    rf"(?i:(?<![\w/.:-])(?:{_join_formats(_DATE_FORMATS)}(?:(?:T|,? (?:at )?){_TIME})?|{_TIME})"
    r"(?![\w/]|[.:-]\d))"
)


class Moment(NamedTuple):
    date: tuple[int | None, int, int | None] | None = None  # year, month, day
    seconds: int | None = None  # since midnight
    may_be_pm: bool = False  # as with 4:30, but not 04:30 or 4:30 am


def parse_moment(text: str) -> Moment | None:
    """Return the date, time or both that all of `text` spells, in normalized notation."""
    if len(text) > 80:
        return None
    if time := _parse_time(text):
        return time
    if not (match := _DATE_AND_TIME.fullmatch(text)) or not (date := _parse_date(match[1])):
        return None
    time = _parse_time(match[2]) if match[2] else Moment()
    # A date in a timestamp column has the time 00:00:00.
    return time and time._replace(date=date, seconds=time.seconds or None)


def is_same_moment(answer: Moment, reference: Moment) -> bool:
    """An answer may add a year or a meridiem that the reference omits, but not omit one."""
    date, seconds = answer.date, answer.seconds
    if date and reference.date and reference.date[0] is None:
        date = (None, *date[1:])
    if seconds is not None and reference.seconds is not None and reference.may_be_pm:
        return date == reference.date and (seconds - reference.seconds) % (12 * 3600) == 0
    return (date, seconds) == reference[:2]


def _parse_date(text: str) -> tuple[int | None, int, int | None] | None:
    for pattern in _DATE_FORMATS:
        if not (match := re.fullmatch(pattern, text, re.IGNORECASE)):
            continue
        fields = match.groupdict()
        name = fields["month"].lower()
        month = int(name) if name.isdecimal() else [x[:3] for x in _MONTHS].index(name[:3]) + 1
        year, day = (int(fields[key]) if fields.get(key) else None for key in ("year", "day"))
        if year is not None and len(fields["year"]) == 2:
            year += 2000 if year < 69 else 1900  # as strptime does
        try:
            datetime.date(year or 2000, month, 1 if day is None else day)
        except ValueError:
            continue
        return year, month, day
    return None


def _parse_time(text: str) -> Moment | None:
    matches = (re.fullmatch(pattern, text.lower()) for pattern in _TIME_FORMATS)
    if not (match := next(filter(None, matches), None)):
        return None
    fields = {name: value for name, value in match.groupdict().items() if value}
    if "name" in fields:
        return Moment(seconds=0 if fields["name"] == "midnight" else 12 * 3600)
    hour = int(number.value) if (number := parse_number(fields["hour"])) else 0
    minute, second = int(fields.get("minute", 0)), int(fields.get("second", 0))
    period = fields.get("meridiem") or fields.get("day_part")
    if hour > 23 or minute > 59 or second > 59:
        return None
    may_be_pm = not period and 1 <= hour <= 12 and not fields["hour"].startswith("0")
    if period and hour <= 12:
        is_am = period in ("a", "morning") or (period == "night" and hour % 12 < 5)
        hour = hour % 12 + (0 if is_am else 12)
    minute += _OFFSET_MINUTES.get(fields.get("offset", ""), 0)
    return Moment(None, (3600 * hour + 60 * minute + second) % 86400, may_be_pm)
