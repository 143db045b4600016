"""One of two processes that run a collective under a given number of extra stack frames."""

import sys

from jaxdistill.config.common import DistributedConfig
from jaxdistill.distributed import hosts
from tests.host import keep_gloo_on_loopback


def gather_at_depth(value, stack_depth):
    return gather_at_depth(value, stack_depth - 1) if stack_depth else hosts.all_gather(value)


address, process_id, stack_depth = sys.argv[1], *map(int, sys.argv[2:])
keep_gloo_on_loopback()
hosts.initialize_cluster(
    DistributedConfig(coordinator=address, num_processes=2, process_id=process_id)
)
print("gathered", gather_at_depth(process_id, stack_depth))
