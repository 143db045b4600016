"""The command line, as one of several processes that communicate over loopback only."""

import functools

from jax._src.lib import _jax

from jaxdistill.__main__ import main


def keep_gloo_on_loopback():
    """By default, Gloo listens on the address that the hostname resolves to."""
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )


if __name__ == "__main__":
    keep_gloo_on_loopback()
    main()
