"""The startup sequence that `train`, `generate` and `evaluate` share."""

from collections.abc import Callable
from typing import Any

from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.config.generation import GenerationConfig
from jaxdistill.config.schema import Config
from jaxdistill.distributed import hosts
from jaxdistill.distributed.hardware import Hardware
from jaxdistill.distributed.runtime import initialize_runtime
from jaxdistill.storage.resolved_inputs import ResolvedInputs, get_default_inputs
from jaxdistill.utils.console import Console


def start_job[C: (Config, GenerationConfig, EvaluationConfig)](
    config: C, read_record: Callable[[C], Any], *, stderr: bool = False
) -> tuple[C, Hardware, ResolvedInputs, Console]:
    """Join the cluster. The inputs are those of the record that `read_record` finds, if any."""
    hardware, config = initialize_runtime(config)

    def read_inputs() -> str:
        record = read_record(config)
        return (record.resolved_inputs if record else get_default_inputs()).model_dump_json()

    inputs = ResolvedInputs.model_validate_json(hosts.run_on_primary_host(read_inputs))
    return config, hardware, inputs, Console(stderr=stderr, quiet=not hosts.is_primary_host())
