import re
import time

import numpy as np
import pytest

from jaxdistill.config.schema import RewardConfig
from jaxdistill.rewards import Reward, RewardedRow, compute_group_advantages
from jaxdistill.utils.errors import UserError


def build_reward(name, **settings):
    name = name if name in ("exact", "math", "choice") else f"tests.custom_rewards:{name}"
    return Reward(RewardConfig(name=name, **settings))


@pytest.mark.parametrize(
    ("name", "completion", "answer", "score"),
    [
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "It is Paris", "Paris", 0),
        ("exact", "2 + 2 is\n#### 4 ", "Twice 2. #### 4", 1),
        ("exact", "4 #### 5", "4", 0),
        ("choice", r"Not \boxed{A}, but \boxed{\text{(C) iron}}", "C", 1),
        ("choice", "The answer is A. No: **Answer:** (B)", "B", 1),
        ("choice", "The answer is B because", "b", 1),
        ("choice", " D. ", "D", 1),
        ("choice", "The answer is A cell", "A", 0),
        ("choice", "The answer is B or C", "B", 0),
        ("choice", r"\boxed{CO_2}", "C", 0),
        ("choice", "A gas is light.", "A", 0),
        ("exact", "<think>hm</think>\n\nParis", "Paris", 1),
        ("choice", "B) 4 eV", "B", 1),
        ("choice", "The correct option is A because", "A", 1),
        ("choice", r"\boxed{\text{Option B}}", "B", 1),
        ("choice", r"E = \boxed{4.2}. The answer is option B.", "B", 1),
        ("math", r"<think>The final answer is $\boxed{41}$. I hope</think> \boxed{42}", "42", 1),
        ("math", r"<think>Maybe \boxed{42}.</think> The answer is 41.", "42", 0),
        ("math", "<think>Next, n = 42", "42", 0),
        ("math", r"x = \boxed{9}, so y = \boxed{\frac{36}{2}}", "18", 1),
        ("math", r"The final answer is $\boxed{18}$. I hope... No, \boxed{9}", "18", 0),
        ("math", r"$\boxed{3}$ and $\boxed{2}$", "2, 3", 1),
        ("math", "#### Final Answer: 18", "18", 1),
        ("math", r"It is \boxed{\text{paris}}.", "Paris", 1),
        ("math", r"\boxed{Pairs}", "Paris", 0),
        ("math", r"So it is $\boxed{0.5}$.", r"\frac{1}{2}", 1),
        ("math", "The answer is 1000.", "She has 10 * 100 = 1000 eggs.\n#### 1,000", 1),
        ("math", r"$(x+1)^2$", r"Expanding 3 terms gives $\boxed{x^2+2x+1}$.", 1),
        ("math", "The answer is 18.", "$18$", 1),
        ("math", "The answer is 18.", r"\$18", 1),
        ("math", "The answer is 18.", "Half of 36 is 18.", 1),
        ("math", r"\boxed{0.00005}", "5e-05", 1),
        ("math", r"\boxed{42}", "So \\boxed{42}.\n#### Check\nIt works.", 1),
        ("math", "It costs $3 + $4 = $7 each.\n#### 14\n", "14", 1),
        ("math", "The answer is 17.", "18", 0),
        ("math", "", "18", 0),
    ],
)
def test_built_in_rewards(name, completion, answer, score):
    assert build_reward(name)(completion, answer, {}) == score


@pytest.mark.parametrize(
    ("reference", "equal", "unequal"),
    [
        ("1.6e-19", [r"1.6 \times 10^{-19} \text{ C}"], [r"4.8 \times 10^{-19}", "0"]),
        ("3e-7", ["0.0000003"], ["0.0000001"]),
        (r"\frac{1}{2^{61}}", ["2^{-61}", "4.336809e-19"], [r"\frac{1}{2^{60}}", "0", "4.3e-19"]),
        (r"\frac{1}{200!}", [r"\frac{201}{201!}"], [r"\frac{1}{201!}"]),
        ("2^{400}", ["4^{200}", str(2**400)], ["2^{400} + 1"]),
        ("4.5e33", ["4.5e33", "4.500000000000001e33"], ["4.5", "4.6e33"]),
        ("(1e-9, 2)", ["(10^{-9}, 2.0)"], ["(2e-9, 2)", "(2, 1e-9)"]),
        (r"\{10^{-30}, 1\}", ["1, 1e-30"], [r"\{10^{-31}, 1\}"]),
        ("10^{-30} x", [r"\frac{x}{10^{30}}"], ["10^{-31} x"]),
        (r"\frac13", ["0.333333", r"0.\overline{3}", "⅓", "one third"], ["0.33", "0.3333"]),
        (r"\sqrt{2}", ["1.414214", "sqrt(2)", "√2", r"\sqrt2 \approx 1.41"], ["1.41", "2"]),
        (r"2\pi", ["2π", "2*pi", r"2\pi \text{ square units}"], ["2", r"\pi"]),
        ("1234567.89", ["1,234,567.89", "1.234.567,89", "12,34,567.89"], ["1234567.88"]),
        ("3.5", ["3,5", "3{,}5", "3½", "three and a half"], ["3, 5", "35"]),
        ("1500000", ["1.5 million", "one million five hundred thousand"], ["1.5", "1.5 billion"]),
        ("042", ["forty-two", "42nd", r"\$42", "42 apples"], ["41 or 42", r"41 \approx 42"]),
        ("5", [r"\text{The total is } 5", "5 pm"], [r"5 \text{ or more}", "5t", r"\text{not } 5"]),
        ("2", ["2^1"], ["2k", "2ab", "2m", "2 x", "2!!+1"]),
        (r"12.5\%", ["12.5", "0.125", "12.5 percent"], [r"0.125\%", "1.25"]),
        ("0.5", [r"50\%"], [r"0.5\%", "50"]),
        (r"\$18.90", ["18.9", "18.90 dollars", "$18.90"], ["€18.90", "18.90 cents"]),
        ("5 cm", ["5", "5cm", "50 mm"], ["5 m", "5m", "5 cm^2", "5 kg"]),
        (
            "7",
            ["7 dozen eggs", r"\$7/hour", "7Mb", r"7\text{ two-digit numbers}"],
            ["3 4", "7 million"],
        ),
        (r"0.5\text{ M}", ["0.5", r"\frac12\,\mathrm{M}"], [r"0.5\text{ u}", "0.5 m"]),
        ("5 apples", ["5", "five red apples"], ["5 oranges"]),
        ("90 minutes", ["1 hour and 30 minutes", "1.5 h"], ["1 hour 20 minutes", "90 seconds"]),
        (r"25^\circ\text{C}", ["25°C", "25 degrees Celsius", "25°", "25"], ["25°F"]),
        (r"90^\circ", ["90", "90 degrees"], ["90 radians"]),
        ("4:30", ["4:30 pm", "half past four"], ["2:15", r"\frac{2}{15}", "4", "30"]),
        ("12:00 PM", ["noon", "12 pm"], ["midnight", "12:00 AM"]),
        ("1:2:3", ["2:4:6"], ["1:3:2", "1:6"]),
        ("IV", [r"\text{IV}"], ["VI"]),
        ("2e-1", ["0.2", "-1 + 2e"], ["2e + 1"]),
        ("5 m/s", [r"5\,\frac{\text{m}}{\text{s}}", "18 km/h"], ["5 km/h", "5 m"]),
        ("3:4", [r"\frac{3}{4}", "6:8"], ["4:3"]),
        ("2024-01-05", ["1/5/2024", "5 January 2024"], ["2018", "2024-05-01", "January 5"]),
        ("2018", ["2018 AD"], ["2024-01-05"]),
        ("No", ["no", r"\text{No.}", "False"], ["Yes", "On", "Not", r"\text{yes or no}"]),
        ("New York", [r"\text{new york}"], ["York", "New Work"]),
        ("Route 66", [r"\text{route 66}"], ["Outer 66", "66"]),
        ("xy", ["yx"], ["x"]),
        (r"\text{(C)}", ["C", "(c)", r"\textbf{(C) } 12"], ["D", "C, D"]),
        ("52_8", ["52", "52_{8}"], ["52_9"]),
        ("x = 5", ["5", "x=5.0"], ["y = 5"]),
        ("y = 2x + 3", ["2x - y + 3 = 0", "y = 3 + 2x"], ["y = 2x"]),
        ("1, -2", [r"x = -2 \text{ or } x = 1"], ["1", "1, 2", "1, -2, 3"]),
        ("(3, 4]", [r"\left(3,4\right]"], ["(3, 4)", "[3, 4]"]),
        (r"(-\infty, 0) \cup (1, 2)", [r"(1,2)\cup(-\infty,0)"], [r"(-\infty, 0)"]),
        (r"x \in [-2,7]", [r"-2 \le x \le 7", "7 >= x >= -2"], [r"-2 < x \le 7", r"x \le 7"]),
        ("(-2, 2)", ["-2 < x < 2"], ["x^2 < 4", "|x| < 2", "-2 < x > 2"]),
        (r"x \geq 2", [r"[2, \infty)"], [r"(2, \infty)", r"(-\infty, 2]"]),
        (
            r"(-\infty, 2) \cup (3, \infty)",
            [r"x > 3 \text{ or } 2 > x"],
            ["x < 2", r"x < 2 \text{ or } y > 3"],
        ),
        ("150 minutes", ["2h30m", "2h 30m", "2h29m60s", "149m60s"], ["2h20m", "2m30s"]),
        ("27.0", [r"\textbf{(C)}\ 27"], [r"\textbf{(C)}\ 28", "(A) 26 (B) 27"]),
        ("4.5e33", [r"4.5 \times 10^{33}\,\mathrm{erg\,s^{-1}}"], [r"4.5\,\mathrm{erg\,s^{-1}}"]),
        ("np.arcsin(10/13)", [r"\arcsin\frac{10}{13}"], [r"\arccos\frac{10}{13}"]),
        ("14/3", [r"14/3 \text{ (or 4.67)}"], [r"14/3 \text{ or } 5", r"4.67 \text{ or } 4.7"]),
        (r"$\frac{n}{2}$.", ["n/2"], ["2", "n"]),
    ],
)
def test_math_comparison(reference, equal, unequal):
    reward = build_reward("math", timeout_seconds=None)
    accepted = [
        x for x in [reference, *equal, *unequal] if reward(rf"\boxed{{{x}}}", reference, {})
    ]
    assert accepted == [reference, *equal]


@pytest.mark.parametrize(
    ("response", "reference", "extracted", "score"),
    [
        ("No", "No", "No", 1),
        ("No, because 7 is odd.", "No", "No", 1),
        ("The answer is yes, since 8 is even.", "No", "yes", 0),
        ("The capital is Paris.", "Paris", "Paris", 1),
        ("It is not Paris.", "Paris", "not Paris", 0),
        ("<answer>42</answer>", "42", "42", 1),
        ("<answer>41</answer> or <answer> The total is 42. </answer> 7", "42", "42", 1),
        (r"Put it in \boxed{}. \boxed 42", "42", "42", 1),
        (r"\boxed{42}, no: \boxed{42", "42", None, 0),
        ("She makes 9 * $2 = $18 a day.", "18", "9 * $2 = $18", 1),
        ("The answer is 18 dollars, since 9 eggs sell.", "18", "18 dollars", 1),
        ("The answer is 17 or 18.", "18", "17 or 18", 0),
        (r"So \begin{align*} x &= 3 + 2 \\ &= 5. \end{align*}", "5", "x = 3 + 2 = 5", 1),
        ("There are 6 values of $x$.", "6", "6", 1),
        ("The answer is not 18.", "18", None, 0),
        ("So there are forty-two.", "42", "forty-two", 1),
        ("Answer: 17 (or maybe 18)", "17", "17 or 18", 0),
        ("She has 17 apples or perhaps 18 apples.", "18", "17 or 18", 0),
        ("The answer is between 17 and 18.", "18", "17 or 18", 0),
        ("The answer is 17 to 18.", "17", "17 or 18", 0),
        ("The price rose from 17 to 18.", "18", "18", 1),
        ("The answer cannot be 18.", "18", None, 0),
        (r"$\boxed{17}$ or $\boxed{18}$", "18", "17 or 18", 0),
        (r"\boxed{1/2} or \boxed{0.5}", "0.5", "1/2 or 0.5", 1),
        (r"\boxed{(C)}, \boxed{18}", "18", "18", 1),
        ("\\boxed{17}\nThat is wrong.\nAnswer: 18", "17", "18", 0),
        ("\\boxed{14/3}\nAnswer: 4.67", "14/3", "14/3", 1),
        ("Answer: First, she has 16. That leaves 13.", "13", "13", 1),
        ("Answer:\n1. She has 16.\n2. That leaves 13.", "1", "13", 0),
        ("He pays **$64** for the 16 glasses.", "64", "$64", 1),
        ("The cost of **16 glasses** is $64.", "64", "$64", 1),
        ("The **total** comes to 64.", "64", "64", 1),
        ("So 16 people back horse #12.", "16", "16", 1),
        (r"Answer: 11,\! 100", "11100", r"11,\! 100", 1),
        ("No one knows.", "1", None, 0),
        ("It takes 1 hour 30 minutes in all.", "90 min", "1 hour 30 minutes", 1),
        ("It was on January 5, 2024, about 3 years ago.", "2024-01-05", "January 5, 2024", 1),
        ("The roots are $x = 2$ and $x = 3$ only.", "3, 2", "$x = 2$ and $x = 3$", 1),
    ],
)
def test_math_extraction(response, reference, extracted, score):
    assert build_reward("math").grade(response, reference, {}) == (score, extracted)


@pytest.mark.parametrize(
    ("response", "extracted"),
    [
        ("The answer is (b)", "B"),
        ("The answer is B. Another option is C.", "B"),
        ("The answer is B, and A is wrong.", "B"),
        ("Option A is wrong. Option B is correct.", "B"),
        ("It is a metal, so (B).", "B"),
        ("Iron rusts.\n\nB", "B"),
        ("The answer is a metal.", None),
        ("The answer is (a) or (b).", None),
        ("The answer is B. No, the answer is B/C.", None),
        (r"\boxed{A, B}", None),
        ("Answer: A B C D", None),
        ("A. iron\nB. gold\nC. tin", None),
        ("It is not (B).", None),
        (r"\boxed{A} or \boxed{B}", None),
        (r"\boxed{(A)(B)(C)}", None),
        ("The answer is A) iron or B) gold.", None),
        ("Answer: A-D", None),
        ("The answer is (C) tin rather than (A) or (B).", "C"),
        ("Answer:\nA. iron\nB. gold\nC. tin", None),
        ("The answer is (D) A and B.", "D"),
        ("The answer is B. A common wrong answer is C.", "B"),
    ],
)
def test_option_extraction(response, extracted):
    assert build_reward("choice").grade(response, "B", {}).extracted_answer == extracted


@pytest.mark.parametrize("phrase", ["1 ", "(", "x = ", r"\(", r"\begin{align}", "The answer is "])
def test_repetitive_completion_does_not_time_out(phrase):
    assert build_reward("math")("The answer is " + phrase * (300_000 // len(phrase)), "18", {}) == 0


def test_deeply_nested_answer_does_not_time_out():
    assert build_reward("math")(rf"\boxed{{{'(' * 900}1{')' * 900}}}", "18", {}) == 0


@pytest.mark.parametrize(("name", "answer"), [("choice", "2"), ("choice", "iron"), ("math", "$ $")])
def test_unusable_reference_is_rejected_with_its_location(name, answer):
    with pytest.raises(UserError, match=r"a\.jsonl, line 3: expected"):
        build_reward(name).check_rows([RewardedRow("a.jsonl, line 3", answer, {})])


@pytest.mark.parametrize(
    ("name", "completion"),
    [("math", r"$\boxed{9^{9^{9^{9}}}}$"), ("endless", ""), ("suppresses_timeout", "")],
)
def test_timeout_gives_no_score_and_cancels_the_alarm(name, completion):
    assert build_reward(name, timeout_seconds=0.2)(completion, "1", {}) is None
    time.sleep(0.15)  # an alarm that was still set would fire here


@pytest.mark.parametrize("value", [float("nan"), float("inf"), None, "1", [1], (1.0, ["a", "b"])])
def test_only_a_finite_number_is_a_score(value):
    reward = build_reward("echoes", options={"column": "x"})
    assert [reward("", "", {"x": x}) for x in (True, np.float32(0.5), -2)] == [1, 0.5, -2]
    with pytest.raises(UserError, match=re.escape(f"must return a finite number, not {value!r}")):
        reward("", "", {"x": value})


def test_reward_that_exits_does_not_end_the_process():
    with pytest.raises(UserError, match="raised SystemExit"):
        build_reward("exits")("", "", {})


def test_missing_option_is_rejected_at_construction():
    with pytest.raises(UserError, match=r"cannot be called with \(reply, row\): missing"):
        build_reward("echoes")


def test_group_advantages_use_the_sample_deviation():
    advantages = compute_group_advantages(np.array([1.0, 0, 0, 0]))
    np.testing.assert_allclose(advantages, np.array([0.75, -0.25, -0.25, -0.25]) / 0.5001)
    assert not compute_group_advantages(np.ones(3)).any()
