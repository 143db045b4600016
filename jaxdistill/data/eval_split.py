"""Selects the prompts of the validation split for `data.eval_share`."""

import numpy as np


def select_eval_prompts(prompt_hashes: np.ndarray, strata: np.ndarray, share: float) -> np.ndarray:
    """Return the lowest `share` of each stratum's prompt hashes, given one entry for each row.

    A stratum with two or more prompts gets at least one in each split. A prompt in several strata
    is assigned by the smallest of them. The result depends on neither seed nor row order.
    """
    prompts, prompt_indices = np.unique(prompt_hashes, return_inverse=True)
    order = np.argsort(strata)
    _, starts = np.unique(strata[order], return_index=True)
    groups = map(np.unique, np.split(prompt_indices[order], starts[1:]))
    is_assigned, is_eval = np.zeros((2, len(prompts)), bool)
    for indices in sorted(groups, key=len):
        eval_count = min(max(1, round(share * len(indices))), len(indices) - 1)
        missing_count = max(eval_count - is_eval[indices].sum(), 0)
        is_eval[indices[~is_assigned[indices]][:missing_count]] = True
        is_assigned[indices] = True
    return prompts[is_eval]
