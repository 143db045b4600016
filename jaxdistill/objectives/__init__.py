"""An objective is a pure function from `Targets` to a `Loss`. These names are for writing one."""

from jaxdistill.objectives.divergences import kl
from jaxdistill.objectives.targets import Distribution, Loss, Objective, Targets
from jaxdistill.objectives.weighted import weighted_nll

__all__ = ["Distribution", "Loss", "Objective", "Targets", "kl", "weighted_nll"]
