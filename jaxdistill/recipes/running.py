"""Runs a recipe's trials in order, then writes its tables."""

import datetime
import gc
import hashlib
from pathlib import Path
from typing import Any

import filelock
import jax

from jaxdistill.config.schema import Config
from jaxdistill.distributed import hosts, runtime
from jaxdistill.evaluation import evaluate
from jaxdistill.generation import generate
from jaxdistill.recipes.input_files import InputFiles
from jaxdistill.recipes.reading import Recipe
from jaxdistill.recipes.shared_inputs import SharedInputs
from jaxdistill.recipes.stage_runs import CompletionRecord, StageRun
from jaxdistill.recipes.stored_fingerprints import check_stored_fingerprints
from jaxdistill.recipes.tables import write_tables
from jaxdistill.reporting import write_report
from jaxdistill.training.plugins import resolve_plugins
from jaxdistill.training.run import TrainResult, train
from jaxdistill.utils import files
from jaxdistill.utils.console import Console
from jaxdistill.utils.errors import prefix_errors

# Each compiled program takes memory mappings, and a process has a limited number of them.
_TRIALS_PER_CACHE_CLEAR = 12


def reproduce(recipe: Recipe, dry_run: bool = False) -> None:
    if not dry_run:
        runtime.initialize_runtime(recipe.trials[0].build_config())
    console = Console(quiet=not (dry_run or hosts.is_primary_host()))
    pending = [trial for trial in recipe.trials if _is_pending(trial)]
    input_files, shared_inputs = InputFiles(), SharedInputs(recipe.trials)
    hosts.run_on_primary_host(lambda: _check_finished_inputs(recipe, input_files))
    for table in recipe.tables:
        if empty_rows := [label for label, trials in table.trials.items() if not trials]:
            console.print_message(f"In {table.title}, no trial matches {', '.join(empty_rows)}.")
    for number, trial in enumerate(recipe.trials, 1):
        status = _describe_trial(trial) if trial in pending else "finished"
        console.print_message(f"[{number}/{len(recipe.trials)}] {trial.name}: {status}")
        if trial in pending and not dry_run:
            with prefix_errors(f"stage {trial.name}"), shared_inputs.apply_to(trial):
                _run_trial(trial, recipe, input_files)
            if number % _TRIALS_PER_CACHE_CLEAR == 0:
                jax.clear_caches()
    if not dry_run:
        console.print_message(hosts.run_on_primary_host(lambda: write_tables(recipe)))
        if any(trial.command != "generate" for trial in recipe.trials):
            report_file = recipe.directory / "report.html"
            hosts.run_on_primary_host(lambda: write_report([recipe.directory], report_file))
            console.print_message(f"The report is {report_file}")


def _describe_trial(trial: StageRun) -> str:
    names = dict.fromkeys(
        sources[0].name if reference.tag == "!from" else repr(reference)
        for reference, sources in trial.sources.items()
    )
    return f"{trial.command}, from {', '.join(names)}" if names else trial.command


def _is_pending(trial: StageRun) -> bool:
    """Also resolve the trial's plugins, so that an invalid one fails before any trial runs."""
    with prefix_errors(f"stage {trial.name}"):
        if trial.is_finished():
            return False
        if isinstance(config := trial.build_config(), Config):
            resolve_plugins(config)
    return True


def _check_finished_inputs(recipe: Recipe, input_files: InputFiles) -> None:
    for trial in recipe.trials:
        if (record := trial.read_record()) and record.input_digests:
            input_files.add_finished(trial, record.input_digests)
            with prefix_errors(f"stage {trial.name}"):
                input_files.check_unchanged(trial)


def _run_trial(trial: StageRun, recipe: Recipe, input_files: InputFiles) -> None:
    input_digests = hosts.run_on_primary_host(lambda: input_files.check_unchanged(trial))
    with hosts.synchronize_errors():
        config = trial.build_config(_fetch_artifact)
        check_stored_fingerprints(trial, config, recipe.trials)
    run_job: Any = {"train": train, "generate": generate, "evaluate": evaluate}[trial.command]
    result = run_job(config)
    record_json = CompletionRecord(
        time=datetime.datetime.now(datetime.UTC).isoformat(),
        config=trial.dump_portable_config(),
        sources=trial.read_source_times(),
        selection_score=result.selection_score if isinstance(result, TrainResult) else None,
        devices=jax.device_count(),
        input_digests=input_digests,
    ).model_dump_json(indent=2)
    input_files.add_finished(trial, input_digests)
    hosts.run_on_primary_host(lambda: files.write_text(trial.record_file, record_json))
    gc.collect()  # frees device memory for the next trial


def _fetch_artifact(source: StageRun) -> Path:
    """Return the artifact's path. Models load only locally, so copy a remote one to the cache."""
    if source.command != "train" or not files.is_remote(source.artifact):
        return source.artifact
    digest = hashlib.sha256(source.record_file.read_bytes()).hexdigest()
    local_path = files.get_cache_directory() / "models" / digest
    files.create_private_directory(local_path.parent, "XDG_CACHE_HOME")
    with filelock.FileLock(f"{local_path}.lock"):  # several processes may share a machine
        if not local_path.exists():
            with files.write_atomically(local_path) as temporary_path:
                files.copy_path(source.artifact, temporary_path)
    return local_path
