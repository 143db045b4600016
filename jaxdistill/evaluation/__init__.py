"""Benchmark evaluation: generates responses, grades them and computes scores."""

from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.evaluation.run import evaluate

__all__ = ["EvaluationConfig", "evaluate"]
