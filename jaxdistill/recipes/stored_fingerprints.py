"""Detects edited inputs of finished trials whose `finished.json` has no file digests.

A new trial that differs from such a trial only in its seed must match its stored fingerprints.
"""

from collections.abc import Iterable
from typing import Any

from jaxdistill.distributed.hardware import Hardware
from jaxdistill.evaluation.task import BenchmarkTask
from jaxdistill.generation.run import prepare_generation
from jaxdistill.inference.model import InferenceModel
from jaxdistill.recipes.input_files import build_changed_input_error, list_inputs
from jaxdistill.recipes.shared_inputs import JobManifest
from jaxdistill.recipes.stage_runs import COMMANDS, StageRun
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.training.preparation import prepare_training
from jaxdistill.utils.console import Console
from jaxdistill.utils.files import read_json


def check_stored_fingerprints(trial: StageRun, config: Any, trials: Iterable[StageRun]) -> None:
    """Compare `trial`, whose resolved config is `config`, with another seed that has no digests."""
    point = trial.seedless_point
    siblings = (x for x in trials if x.stage == trial.stage and x.seedless_point == point)
    legacy = (x for x in siblings if (record := x.read_record()) and record.input_digests is None)
    if not (sibling := next(legacy, None)):
        return
    manifest = read_json(sibling.directory / COMMANDS[trial.command].manifest, JobManifest)
    if not manifest:
        return
    inputs, sibling_inputs = list_inputs(trial), list_inputs(sibling)
    for key in _list_changed_keys(sibling, config, manifest):
        paths = {name: path for name, path in inputs.items() if f"{name}.".startswith(f"{key}.")}
        if key == "data.eval" and not paths:  # data.eval_share takes the rows from data.train
            paths = {name: path for name, path in inputs.items() if name.startswith("data.train.")}
        if paths and paths.items() <= sibling_inputs.items():  # else each seed has its own input
            raise build_changed_input_error(" or ".join(paths.values()), "modified", sibling)


def _list_changed_keys(sibling: StageRun, config: Any, manifest: JobManifest) -> list[str]:
    hardware, inputs = Hardware.detect(), manifest.resolved_inputs
    if sibling.command == "evaluate":
        return _list_changed_benchmarks(sibling, config, inputs)
    if sibling.command == "train":
        actual = prepare_training(config, hardware, inputs, lambda _: None).compute_fingerprints()
    else:
        job = prepare_generation(config, hardware, inputs, Console(quiet=True))
        actual = job.get_fingerprints()
    changed = (key for key, stored in manifest.fingerprints.items() if actual.get(key) != stored)
    return ["model" if key == "weights" else key for key in changed]


def _list_changed_benchmarks(sibling: StageRun, config: Any, inputs: ResolvedInputs) -> list[str]:
    """An evaluation records only its prompts, so an edit to the answers alone is not detected."""
    model, changed = InferenceModel.from_config(config, Hardware.detect(), inputs), []
    for name, benchmark in config.resolve_benchmarks().items():
        task = BenchmarkTask(benchmark, model.chat, model.model.context_length, inputs)
        if task.create_response_cache(sibling.directory / name, {}).list_differences(["prompts"]):
            changed.append(f"benchmarks.{name}")
    return changed
