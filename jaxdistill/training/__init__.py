"""Training: preparation, the train step, the training loop, checkpoints and export."""

from jaxdistill.training.exporting import export
from jaxdistill.training.planning import Plan, plan
from jaxdistill.training.run import TrainResult, train

__all__ = ["Plan", "TrainResult", "export", "plan", "train"]
