"""Separates a quantity's unit from its value, and converts between units."""

import collections
import re
from fractions import Fraction
from typing import NamedTuple

from jaxdistill.rewards.math.notation import FUNCTION_NAMES
from jaxdistill.rewards.math.numbers import NUMBER_WORDS, parse_number

# Symbols (case-sensitive) | names | size | base units | whether SI prefixes apply.
_DEFINITIONS = r"""
m | meter metre | 1 | m | SI
g gm | gram gramme | 1/1000 | kg | SI
s | second sec | 1 | s | SI
L l | liter litre | 1/1000 | m^3 | SI
A | ampere amp | 1 | A | SI
K | kelvin | 1 | K |
mol | mole | 1 | mol | SI
M | molar | 1000 | mol m^-3 | SI
Hz | hertz | 1 | s^-1 | SI
N | newton | 1 | kg m s^-2 | SI
Pa | pascal | 1 | kg m^-1 s^-2 | SI
J | joule | 1 | kg m^2 s^-2 | SI
eV | electronvolt | 1.602176634e-19 | kg m^2 s^-2 | SI
cal | calorie | 4.184 | kg m^2 s^-2 | SI
W | watt | 1 | kg m^2 s^-3 | SI
Wh | watthour | 3600 | kg m^2 s^-2 | SI
C | coulomb | 1 | A s | SI
V | volt | 1 | kg m^2 s^-3 A^-1 | SI
Ω | ohm | 1 | kg m^2 s^-3 A^-2 | SI
F | farad | 1 | kg^-1 m^-2 s^4 A^2 | SI
T | tesla | 1 | kg s^-2 A^-1 | SI
B | byte | 8 | bit | SI
| bit | 1 | bit |
atm | atmosphere | 101325 | kg m^-1 s^-2 |
in | inch | 0.0254 | m |
ft | foot feet | 0.3048 | m |
yd | yard | 0.9144 | m |
mi | mile | 1609.344 | m |
ha | hectare | 10000 | m^2 |
| acre | 4046.8564224 | m^2 |
cc | | 1e-6 | m^3 |
gal | gallon | 0.003785411784 | m^3 |
qt | quart | 0.000946352946 | m^3 |
pt | pint | 0.000473176473 | m^3 |
| kilo | 1 | kg |
| tonne | 1000 | kg |
lb £ GBP | pound lb | 0.45359237 | kg |
oz | ounce | 0.028349523125 | kg |
| minute min | 60 | s |
h | hour hr | 3600 | s |
| day | 86400 | s |
| week wk | 604800 | s |
| month | 1 | month |
| year yr | 12 | month |
| mph | 0.44704 | m s^-1 |
| kph kmph | 5/18 | m s^-1 |
° | degree deg | 1 | degree |
| radian rad | 1 | radian |
°C | celsius centigrade | 1 | celsius |
°F | fahrenheit | 1 | fahrenheit |
% | percent pct percentage | 1/100 | percent |
\$ USD | dollar | 1 | currency dollar |
¢ | cent | 1/100 | currency dollar |
€ EUR | euro | 1 | currency euro |
¥ JPY | yen yuan | 1 | currency yen |
₹ INR Rs | rupee | 1 | currency rupee |
"""
_PREFIXES = {"n": ("nano", -9), "μ": ("micro", -6), "m": ("milli", -3), "c": ("centi", -2)}
_PREFIXES |= {"d": ("deci", -1), "k": ("kilo", 3), "M": ("mega", 6), "G": ("giga", 9)}
_POWER_PREFIXES = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_SUFFIXES = {"squared": 2, "cubed": 3}
_STOP_WORDS = frozenset(("a", "an", "the", "in", "of", "at", "on", "each", "total", "per", "unit"))
# After a number, these words change or qualify its value.
_OPERATOR_WORD = re.compile(
    rf"{FUNCTION_NAMES}|or|and|not|to|than|plus|minus|over|factorial|squared|cubed|point|root"
    r"|max|maybe|least|most|wrong|incorrect|abc|xyz|(?:hundred|thousand|million|billion)(?:th)?s?"
)
_WORD = r"\\\$|°[CF]\b|[°%¢€£¥₹]|[^\W\d_]+"
_TOKEN = re.compile(rf" ?(?:(/|\\cdot|\*|[()])|({_WORD})\.?(?: ?\^\{{ ?(-?\d) ?\}})?)")
_UNIT_START = re.compile(r"(?<=[\d}). ])(?:\\\$|[°%¢€£¥₹]|[^\W\d_])|[°%]")
_CURRENCY_PREFIX = re.compile(r"([-+]?) ?(?:US)?(\\\$|[€£¥₹]|(?:USD|EUR|GBP|INR|Rs)\b)\.? ?(.+)")
_SHORT_NOUN = re.compile(r"AD|BC|[A-Z][b-w]")  # such as Mb or Gy, but not the product Ax
_AMOUNT_SCALES = {"k": "e3", "K": "e3", "M": "e6", "B": "e9", "bn": "e9"}  # as in $5k
_MAX_UNIT_LENGTH = 80


class Unit(NamedTuple):
    size: Fraction
    dimensions: frozenset[tuple[str, int]]
    nouns: frozenset[str] = frozenset()  # what is counted, such as apples


class Quantity(NamedTuple):
    value: str
    unit: Unit | None = None


def _build_tables() -> tuple[dict[str, Unit], dict[str, Unit]]:
    by_symbol, by_name = dict[str, Unit](), dict[str, Unit]()
    for line in _DEFINITIONS.strip().splitlines():
        symbols, names, [size], bases, is_si = (field.split() for field in line.split("|"))
        powers = (base.partition("^") for base in bases)
        dimensions = frozenset((base, int(power or 1)) for base, _, power in powers)
        for symbol, (name, exponent) in ({"": ("", 0)} | (_PREFIXES if is_si else {})).items():
            unit = Unit(Fraction(size) * Fraction(10) ** exponent, dimensions)
            by_symbol |= {symbol + suffix: unit for suffix in symbols}
            by_name |= {name + x + plural: unit for x in names for plural in ("", "s", "es")}
    return by_symbol, by_name


_BY_SYMBOL, _BY_NAME = _build_tables()
PERCENT = _BY_SYMBOL["%"]


def is_unit_word(word: str) -> bool:
    """Return whether `word` can be part of a unit of measurement, such as `km/h` or `square`."""
    if word in ("per", *_POWER_PREFIXES, *_POWER_SUFFIXES):
        return True
    unit = _parse_unit(word)
    return bool(unit and unit.dimensions and not unit.nouns)


def split_quantity(text: str, expects_unit: bool = False) -> Quantity:
    """Split `text` before its unit. The `m` of `5m` is a variable, unless `expects_unit`."""
    if match := _CURRENCY_PREFIX.fullmatch(text):
        amount = re.sub(r"(?<=\d) ?([kKMB]|bn)$", lambda x: _AMOUNT_SCALES[x[1]], match[3])
        return Quantity(match[1] + split_quantity(amount).value, _BY_SYMBOL[match[2]])
    for start in _UNIT_START.finditer(text, max(1, len(text) - _MAX_UNIT_LENGTH)):
        value, suffix = text[: start.start()], text[start.start() :]
        if not (unit := _parse_unit(suffix)) or re.search(r"[-+*/=,<>^_({]\s*$", value):
            continue
        has_letters = re.search(r"[A-Za-z]", re.sub(r"\\(?:pi|sqrt|frac|times|cdot)", "", value))
        is_constant = parse_number(value.strip()) is not None or not has_letters
        is_separate = value.endswith(" ") or not suffix[0].isascii()
        if re.fullmatch(r"[A-Za-z](?:\^\{\d\})?", suffix):
            is_unit = is_constant and (is_separate or expects_unit)
        else:
            is_symbolic = unit.dimensions and not unit.nouns and re.search(r"\d", value)
            is_distinct = is_separate or unit.dimensions or _SHORT_NOUN.match(suffix)
            is_unit = bool((is_constant or is_symbolic) and is_distinct)
        if is_unit:
            return _add_compound_parts(value.strip(), unit) or Quantity(value.strip(), unit)
    return Quantity(text)


def _add_compound_parts(value: str, unit: Unit) -> Quantity | None:
    """Express `1 hour 30` minutes as 90 minutes."""
    match = re.fullmatch(r"(.+?[A-Za-z])\.?,? ?(?:and )?(\d[\d.]*)", value)
    if not match:
        return None
    head = split_quantity(match[1], expects_unit=True)
    major, minor = parse_number(head.value), parse_number(match[2])
    if not (major and minor and head.unit and head.unit.dimensions == unit.dimensions):
        return None
    total = major.value * head.unit.size / unit.size + minor.value
    return Quantity(str(total), unit) if head.unit.size > unit.size else None


def find_conversion(source: Unit, target: Unit) -> Fraction | None:
    """Return the factor from `source` to `target`, or None if they measure different things."""
    if source.nouns and target.nouns and not source.nouns & target.nouns:
        return None
    if not all(unit.dimensions or unit.nouns for unit in (source, target)):  # "5 square units"
        return Fraction(1)
    if source.dimensions == target.dimensions:
        return source.size / target.size
    first, second = sorted((dict(source.dimensions), dict(target.dimensions)), key=len)
    if "currency" in first and first.items() <= second.items():  # $5 for 5 dollars per day
        return Fraction(1)
    is_temperature = {*first, *second} in ({"degree", "celsius"}, {"degree", "fahrenheit"})
    return Fraction(1) if is_temperature and len(second) == 1 else None


def _find_unit(word: str) -> Unit | None:
    unit = _BY_SYMBOL.get(word) or _BY_NAME.get(word.lower())
    if not unit and len(word) > 1:  # KM, Kg, kms
        unit = _BY_SYMBOL.get(word.lower()) or _BY_SYMBOL.get(word[:-1] if word[2:] == "s" else "")
    return unit


def _parse_unit(text: str) -> Unit | None:
    text = re.sub(r"(?i)(?:°|deg(?:rees?)?) ?(?:(?=[CF]$)|(?=celsius|centig|fahr))", "°", text)
    text = re.sub(r"(?i)°(?=[a-z]{2})|\bin (?=[a-z]{3}|a )|\bUS (?=dollar)", "", text)
    text = text.replace("per cent", "percent") if text.endswith("per cent") else text
    factors: list[tuple[Unit, int]] = []
    nouns: list[str] = []
    position, sign, power = 0, 1, 1
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            return None
        operator, word, exponent = token.groups("")
        position, name = token.end(), word.lower()
        if operator == "/" or name == "per":
            sign = -1
        elif name in _POWER_PREFIXES and position < len(text):
            power = _POWER_PREFIXES[name]
        elif name in _POWER_SUFFIXES and (factors or nouns):
            factors[-1:] = [(x, n * _POWER_SUFFIXES[name]) for x, n in factors[-1:]]
        elif (not nouns or exponent.startswith("-")) and (unit := _find_unit(word)):
            factors.append((unit, sign * power * int(exponent or 1)))
            power = 1
        elif word:
            is_short = word.isascii() and len(word) < 3 and not _SHORT_NOUN.fullmatch(word)
            is_variable = is_short and not (name in _STOP_WORDS and position < len(text))
            if is_variable or name in NUMBER_WORDS or _OPERATOR_WORD.fullmatch(name):
                return None
            nouns.append(re.sub(r"(?:ie|e)?s$|[ey]$", "", name))
    if not (factors or nouns):
        return None
    size, dimensions = Fraction(1), collections.Counter[str]()
    for unit, count in factors:
        size *= unit.size**count
        dimensions.update({base: count * exponent for base, exponent in unit.dimensions})
    nonzero = frozenset(item for item in dimensions.items() if item[1])
    return Unit(size, nonzero, frozenset(nouns) - _STOP_WORDS - {"th"})
