"""Outcome rewards, which score a whole completion."""

from jaxdistill.rewards.reward import Grade, Reward, RewardedRow, compute_group_advantages

__all__ = ["Grade", "Reward", "RewardedRow", "compute_group_advantages"]
