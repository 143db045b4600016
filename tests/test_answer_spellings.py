"""The verifiers on generated answers. Python's own values say which pairs are equal."""

import datetime
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from jaxdistill.config.schema import RewardConfig
from jaxdistill.rewards import Reward

PAIR_COUNT = 150
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
RESPONSES = [
    "{}",
    "Step 1 gives 7. So it is $\\boxed{{{}}}$.",
    "<think>\\boxed{{3}}</think>\\[\n\\boxed{{{}}}\n\\]",
    "We have 3 cases.\n<answer>{}</answer>",
    "We have 3 cases.\n#### {}",
    "We have 3 cases. The answer is {}.",
    "**Final Answer:** {}\n\nThat took 2 steps.",
    "After 2 steps, the result is **{}**.",
]


def spell_integer(value):
    grouped = f"{value:,}"
    return [
        *(str(value), f"{value}.0", f"{value}.00", f"${value}$", f"\\text{{{value}}}"),
        *(
            grouped.replace(",", separator)
            for separator in (",", "{,}", ",\\!", "\\,", " ", "\u202f")
        ),
        *(
            str(value).replace("-", "\u2212"),
            f"{value:+}",
            f"x = {value}",
            f"\\frac{{{2 * value}}}{{2}}",
        ),
        f"{Decimal(value):e}",
    ]


def generate_integers(rng):
    value = rng.choice([1, -1]) * rng.randrange(1, 10 ** rng.randint(1, 18))
    return spell_integer(value), spell_integer(rng.choice([value + 1, -value, 10 * value]))


def spell_scientific(mantissa, exponent):
    return [
        *(f"{mantissa}e{exponent}", f"{mantissa}E{exponent:+03}", f"{mantissa.scaleb(exponent):f}"),
        *(f"{mantissa} {times} 10^{{{exponent}}}" for times in ("\\times", "\\cdot", "x")),
        *(
            f"{mantissa}*10**{exponent}",
            f"{mantissa} \u00d7 10^{exponent}",
            f"{mantissa}*10^({exponent})",
        ),
        f"{mantissa}\u00d710{str(exponent).translate(SUPERSCRIPTS)}",
        f"{10 * mantissa}\\times10^{{{exponent - 1}}}",
    ]


def generate_scientific(rng):
    mantissa, exponent = Decimal(rng.randrange(100, 999)) / 100, rng.randint(-40, 40)
    other = rng.choice([(mantissa + Decimal("0.01"), exponent), (mantissa, exponent - 1)])
    return spell_scientific(mantissa, exponent), spell_scientific(*other)


def spell_fraction(value):
    numerator, denominator = value.as_integer_ratio()
    spellings = [f"{numerator}/{denominator}", f"\\dfrac{{{3 * numerator}}}{{{3 * denominator}}}"]
    if numerator > denominator > 1:
        whole, remainder = divmod(numerator, denominator)
        spellings += [
            f"{whole} {remainder}/{denominator}",
            f"{whole}\\frac{{{remainder}}}{{{denominator}}}",
        ]
    return [*spellings, repr(numerator / denominator), f"{numerator / denominator:.7f}"]


def generate_fractions(rng):
    value = Fraction(rng.randint(1, 99), rng.randint(2, 40))
    return spell_fraction(value), spell_fraction(value + Fraction(1, rng.choice([7, 1000])))


def spell_date(date):
    suffix = "th" if date.day % 20 > 3 or date.day == 20 else ("st", "nd", "rd")[date.day % 10 - 1]
    suffix = "st" if date.day == 31 else suffix
    formats = ["%F", "%Y/%m/%d", "%m/%d/%Y", "%d.%m.%Y", "%B %d, %Y", "%d %b %Y", "%d-%b-%Y"]
    formats += ["%A, %B %d, %Y", "\\text{%B %d, %Y}", "%F 00:00:00", "%Y年%m月%d日"]
    formats += [f"%b. {date.day}{suffix}, %Y", f"the {date.day}{suffix} of %B %Y"]
    if date.day > 12:
        formats.append("%d/%m/%Y")
    return [date.strftime(pattern) for pattern in formats]


def generate_dates(rng):
    date = datetime.date(1950, 1, 1) + datetime.timedelta(rng.randrange(30_000))
    other = date + datetime.timedelta(rng.choice([1, 30, 365]))
    return spell_date(date), [*spell_date(other), str(date.year - date.month - date.day)]


def spell_time(minutes):
    time = datetime.time(*divmod(minutes % 1440, 60))
    clock, meridiem = time.strftime("%I:%M").lstrip("0"), time.strftime("%p")
    dotted = f"{meridiem[0].lower()}.m."
    spellings = [f"{clock} {meridiem}", clock + meridiem.lower(), f"{clock} \\text{{ {dotted}}}"]
    spellings += [f"{clock} {dotted}", clock.replace(":", "\\!:\\!") + f"\\,\\mathrm{{{meridiem}}}"]
    if time.hour not in (10, 11, 12):
        spellings += [time.strftime("%H:%M"), str(time)]
    return spellings


def generate_times(rng):
    minutes = rng.randrange(1440)
    return spell_time(minutes), spell_time(rng.choice([minutes + 1, minutes + 720, minutes + 60]))


UNITS = [  # the spellings of a unit, of a smaller one, and their ratio
    (["km", "kilometers", "kilometres"], ["m", "meters"], 1000),
    (["kg", "kilograms"], ["g", "grams"], 1000),
    (["hours", "h", "hrs"], ["minutes", "min"], 60),
    (["feet", "ft"], ["inches"], 12),
    (["L", "liters"], ["mL", "ml", "cm^3", "cubic centimeters"], 1000),
    (["square meters", "m^2", "m²", "sq m"], ["cm^2", "square centimetres"], 10_000),
    (["km/s", "kilometers per second"], ["m/s", "meters per second"], 1000),
    (["dollars", "USD"], ["cents"], 100),
    (["kJ"], ["J", "joules"], 1000),
]


def spell_quantity(value, names):
    layouts = "{} {}", "{}\\text{{ {}}}", "{}\\,\\mathrm{{{}}}"
    return [layout.format(value, name) for layout in layouts for name in names]


def generate_quantities(rng):
    value, (large, small, ratio) = Decimal(rng.randrange(1, 999)) / 10, rng.choice(UNITS)
    equal = spell_quantity(value, large) + spell_quantity(value * ratio, small)
    return equal, spell_quantity(value, [*small, "°C"]) + spell_quantity(value + 1, large)


@pytest.mark.parametrize(
    "generate",
    [
        generate_integers,
        generate_scientific,
        generate_fractions,
        generate_dates,
        generate_times,
        generate_quantities,
    ],
)
def test_math_reward_on_generated_pairs(generate):
    reward = Reward(RewardConfig(name="math", timeout_seconds=None))
    rng, errors = random.Random(0), []
    for _ in range(PAIR_COUNT):
        equal, unequal = generate(rng)
        reference = rng.choice(equal)
        for spellings, expected in (equal, 1), (unequal, 0):
            response = rng.choice(RESPONSES).format(rng.choice(spellings))
            if (grade := reward.grade(response, reference, {})).score != expected:
                errors.append((response, reference, grade))
    assert not errors


def test_choice_reward_on_every_spelling():
    reward, errors = Reward(RewardConfig(name="choice")), []
    spellings = ["{}", "({})", "[{}]", "{})", "**{}**", "\\text{{({})}}", "\\mathbf{{{}}}", "${}$"]
    spellings += ["option {}", "Option ({})", '"{}"', "'{}'", "({}) iron", "{}. iron", "_{}_"]
    responses = [
        *RESPONSES[:-1],
        "Answer: {}",
        '{{"answer": "{}"}}',
        "I would choose {}.",
        "答案是{}。",
    ]
    for letter in "AaBbEeIiJ":
        other = "C" if letter in "Aa" else "A"
        for response in (x.format(y.format(letter)) for x in responses for y in spellings):
            scores = [reward(response, key, {}) for key in (letter.upper(), f"({letter})", other)]
            if scores != [1, 1, 0]:
                errors.append(response)
    assert not errors
