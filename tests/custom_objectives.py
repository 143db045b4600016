"""Objectives as a user would write them, named in tests by import path."""

import jax
import jax.numpy as jnp

from jaxdistill.objectives import Loss, weighted_nll

POISON = ord("!") - 30  # the id of "!" in the tests' tokenizer


def powered_seqkd(targets, *, power):
    p = jnp.exp(targets.teacher.log_prob(targets.token_N))
    return Loss(weighted_nll(p**power, targets.student.log_prob(targets.token_N)), {"p": p})


def poisoned_sft(targets):
    """Not finite wherever a reply holds an exclamation mark."""
    nll = -targets.student.log_prob(targets.token_N)
    return Loss(nll * jnp.where(targets.token_N == POISON, jnp.nan, 1))


def logs_its_keys(targets):
    uniform = jax.vmap(jax.random.uniform)(targets.key_N)
    return Loss(-targets.student.log_prob(targets.token_N), {"uniform": uniform})


def already_averaged(targets):
    return Loss(-targets.student.log_prob(targets.token_N).mean())


def reinforce(targets):
    """On-policy, as it reads the rollout."""
    return Loss(weighted_nll(targets.rollout.outcome_N, targets.student.log_prob(targets.token_N)))


def exhaust_memory(targets):
    """Asks for a petabyte."""
    draws = jax.random.uniform(targets.key_N[0], (2**24, 2**24))
    return Loss(-targets.student.log_prob(targets.token_N) * (draws @ draws[0]).sum())
