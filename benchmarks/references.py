"""Checks the verifiers: reference solutions should score 100%, and shuffled ones 0."""

import argparse
import random

from jaxdistill.config.benchmarks import Benchmark
from jaxdistill.evaluation.problems import Problem, read_problems
from jaxdistill.evaluation.task import build_reward_config
from jaxdistill.rewards import Reward, RewardedRow
from jaxdistill.storage.resolved_inputs import ResolvedInputs

# Each benchmark's reference solution, formatted as a model's response.
SOLUTIONS = {
    "gsm8k": "{answer}",
    "math500": "{solution}",
    "humaneval": "```python\n{prompt}{canonical_solution}\n```",
    "mbpp": "```python\n{code}\n```",
}


def check_references(name: str, path: str) -> None:
    benchmark = Benchmark.model_validate({"data": path}).resolve(name)
    problems, _ = read_problems(benchmark, ResolvedInputs())
    reward = Reward(build_reward_config(benchmark))
    reward.check_rows(RewardedRow(x.location, x.answer, x.row) for x in problems)

    def is_correct(problem: Problem, solved: Problem) -> bool:
        return bool(reward(SOLUTIONS[name].format(**solved.row), problem.answer, problem.row))

    failed = [problem.location for problem in problems if not is_correct(problem, problem)]
    order = random.Random(0).sample(problems, len(problems))
    pairs = zip(order, order[1:] + order[:1], strict=True)
    false_positives = [(a, b) for a, b in pairs if is_correct(a, b)]
    correct_count = len(problems) - len(failed)
    print(f"{name}: {correct_count} of {len(problems)}; shuffled, {len(false_positives)}")
    for location in failed:
        print(f"  fails: {location}")
    for a, b in false_positives:
        print(f"  passes: {a.location} ({a.answer[-20:]!r}) with {b.location} ({b.answer[-20:]!r})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="NAME=FILE", nargs="+", help=", ".join(SOLUTIONS))
    for argument in parser.parse_args().files:
        check_references(*argument.split("=", 1))


if __name__ == "__main__":
    main()
