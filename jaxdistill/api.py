"""The Python interface: one function per command. See docs/python.md.

It is a separate module because the command modules must start without importing JAX.
"""

from jaxdistill.config import Config, load_config
from jaxdistill.evaluation import EvaluationConfig, evaluate
from jaxdistill.generation import GenerationConfig, generate
from jaxdistill.objectives import Loss, Targets, kl, weighted_nll
from jaxdistill.recipes.reading import load_recipe
from jaxdistill.recipes.running import reproduce
from jaxdistill.reporting import write_figure, write_report
from jaxdistill.training import export, plan, train
from jaxdistill.utils.errors import UserError

__all__ = [
    "Config",
    "EvaluationConfig",
    "GenerationConfig",
    "Loss",
    "Targets",
    "UserError",
    "evaluate",
    "export",
    "generate",
    "kl",
    "load_config",
    "load_recipe",
    "plan",
    "reproduce",
    "train",
    "weighted_nll",
    "write_figure",
    "write_report",
]
