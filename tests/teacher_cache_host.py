"""One of two processes that score a batch through one teacher cache."""

import json
import sys
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from jaxdistill.config.common import DistributedConfig
from jaxdistill.distributed import hosts
from jaxdistill.teachers import Teacher
from tests import builders
from tests.host import keep_gloo_on_loopback

address, host = sys.argv[1], int(sys.argv[4])
fixture_directory, directory = map(Path, sys.argv[2:4])
keep_gloo_on_loopback()
hosts.initialize_cluster(DistributedConfig(coordinator=address, num_processes=2, process_id=host))
job = builders.make_job(
    builders.configure(fixture_directory, directory, "train.microbatch_tokens=128")
)
[microbatch] = job.batches[0].microbatches
with jax.set_mesh(job.mesh):
    student, key = job.load_student(), job.models.derive_weights_key(job.models.student)
    teachers = job.load_teachers(job.plan_caches(print), student)
    uncached = {None: Teacher(lambda: job.models.teachers[None].load(key))}
    report = {"uncached_kl": job.train_step.evaluate(student, uncached, [microbatch])["kl"]}
    for iteration in range(4):
        if (iteration, host) == (2, 0):
            next(directory.glob("jaxdistill/teachers/*/*/*")).unlink()
        multihost_utils.sync_global_devices("before")
        previous_flops = teachers[None].flops
        report.setdefault("kl", []).append(
            job.train_step.evaluate(student, teachers, [microbatch])["kl"]
        )
        report.setdefault("computed", []).append(teachers[None].flops > previous_flops)
        multihost_utils.sync_global_devices("after")
(directory / f"{host}.json").write_text(json.dumps(report))
