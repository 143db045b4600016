"""Rewards as a user would write them, named in tests by import path."""

import contextlib
import sys

import jax


def short(reply, row, *, unit=1):
    return -len(reply) / unit


def echoes(reply, row, *, column):
    return row[column]


def fails_on_cats(reply, row):
    return 1 / ("cat" not in row["prompt"])


def exits(reply, row):
    sys.exit()


def endless(reply, row):
    while True:
        with contextlib.suppress(Exception):
            sum(range(10**4))


def suppresses_timeout(reply, row):
    with contextlib.suppress(BaseException):
        endless(reply, row)
    return 1


def fails_on_the_second_host(reply, row):
    return 1 / (jax.process_index() == 0)


def share_of_cats(reply, row):
    return reply.split().count("cat") / 4
