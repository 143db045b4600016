"""Runs an evaluation. The model, its teachers and the judge are loaded one after another."""

import functools
from collections.abc import Mapping

import jax

from jaxdistill.config.common import ModelConfig
from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.distributed import hosts
from jaxdistill.distributed.runtime import explain_out_of_memory, use_mesh
from jaxdistill.evaluation.display import describe_task, show_scores
from jaxdistill.evaluation.entropy import measure_entropy_and_kl
from jaxdistill.evaluation.formats import build_model_name, write_external_formats
from jaxdistill.evaluation.judges import resolve_judge
from jaxdistill.evaluation.responses import ResponseGenerator
from jaxdistill.evaluation.task import BenchmarkTask, Responses
from jaxdistill.inference.model import MEMORY_ADVICE, InferenceModel
from jaxdistill.models.spec import ModelSpec, check_embedding_rows
from jaxdistill.models.tokenizer import check_compatible
from jaxdistill.reporting import write_report
from jaxdistill.storage.evaluation_directory import EvaluationDirectory, EvaluationRecord
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.storage.results import BenchmarkScores, Scores
from jaxdistill.storage.startup import start_job
from jaxdistill.utils.console import Console
from jaxdistill.utils.errors import prefix_errors, use_key_formatter
from jaxdistill.utils.files import resolve_path


@use_key_formatter(EvaluationConfig.translate_key)
def evaluate(config: EvaluationConfig) -> Scores:
    """Score the model, reusing the responses and verdicts that `config.output` already holds."""
    output = EvaluationDirectory(resolve_path(config.output))
    config, hardware, inputs, console = start_job(config, lambda _: output.read_record())
    with hosts.synchronize_errors():
        model = InferenceModel.from_config(config, hardware, inputs)
        tasks, teachers = _prepare_tasks(config, model, inputs, console)
        judged_names = [name for name, task in tasks.items() if task.benchmark.has_judge]
        judge = resolve_judge(config, hardware, inputs, console) if judged_names else None
        record = EvaluationRecord(resolved_inputs=inputs, weights=model.model.fingerprint)
        fingerprint = model.get_fingerprints() | {"seed": config.seed}
    caches = {
        name: task.create_response_cache(output.path / name, fingerprint)
        for name, task in tasks.items()
    }
    task_fingerprints = {name: task.fingerprint for name, task in tasks.items()}
    hosts.check_equal_across_hosts(task_fingerprints | fingerprint)
    judge_caches = [judge.create_response_cache(output.path / name) for name in tasks if judge]
    all_caches = [*caches.values(), *judge_caches]
    with hosts.enter_on_primary_host(lambda: output.acquire_lock(record, all_caches)):
        if judge and not all(tasks[name].has_all_responses(caches[name]) for name in judged_names):
            judge.check_connection()
        with use_mesh(model.mesh, config.dtype), explain_out_of_memory(lambda: MEMORY_ADVICE):
            load_weights = functools.cache(model.load_weights)
            generator = ResponseGenerator(model, load_weights, jax.random.key(config.seed), console)
            responses = {
                name: task.generate_responses(generator, caches[name])
                for name, task in tasks.items()
            }
            load_weights.cache_clear()  # frees the weights before other models load
            scores = _measure_responses(model, tasks, teachers, responses)
        for name, task in tasks.items():
            model_name = build_model_name(config.model, caches[name].fingerprint)
            arguments = output.path / name, model_name, task, responses[name]
            hosts.run_on_primary_host(functools.partial(write_external_formats, *arguments))
            with prefix_errors(name):
                metrics = task.grade_responses(responses[name], output.path / name, judge)
            scores[name].metrics = metrics | scores[name].metrics
        result = Scores(model=config.model, benchmarks=scores)
        hosts.run_on_primary_host(lambda: output.add_scores(result))
        hosts.run_on_primary_host(lambda: write_report([output.path], output.report))
    show_scores(console, result)
    console.print_message(f"Responses, verdicts, scores and report.html are in {output.path}")
    return result


def _prepare_tasks(
    config: EvaluationConfig, model: InferenceModel, inputs: ResolvedInputs, console: Console
) -> tuple[dict[str, BenchmarkTask], dict[str, ModelSpec]]:
    """Return the tasks by name and the KL teachers by model, without loading weights."""
    tasks, teachers, tokenizer = {}, {}, model.chat.tokenizer
    for name, benchmark in config.resolve_benchmarks().items():
        system_prompt = model.resolve_system_prompt(benchmark.system_prompt)
        benchmark = benchmark.model_copy(update={"system_prompt": system_prompt})
        with prefix_errors(name):
            tasks[name] = BenchmarkTask(benchmark, model.chat, model.model.context_length, inputs)
            tasks[name].create_engine(model)  # raises if the KV cache is too small
            console.print_message(describe_task(name, tasks[name]))
            if (path := benchmark.kl_teacher) and path not in teachers:
                teacher_config = ModelConfig(model=path)
                teacher = ModelSpec.resolve("kl_teacher", teacher_config, model.dtype, inputs)
                assert teacher.tokenizer is not None
                check_compatible(tokenizer, teacher.tokenizer)
                check_embedding_rows(teacher, tokenizer)
                teachers[path] = teacher.with_mesh(model.mesh)
    for spec in model.model, *teachers.values():
        for notice in spec.list_notices(tokenizer):
            console.print_message(notice)
    return tasks, teachers


def _measure_responses(
    model: InferenceModel,
    tasks: Mapping[str, BenchmarkTask],
    teachers: Mapping[str, ModelSpec],
    responses: Mapping[str, Responses],
) -> dict[str, BenchmarkScores]:
    """Compute the metrics that need no grading: length, truncation rate, entropy and KL."""
    key, scores = jax.random.key(0), {}
    load_decoder = functools.cache(lambda: model.model.load(key))
    for name, task in tasks.items():
        scores[name] = task.summarize_responses(responses[name])
        teacher = teachers.get(task.benchmark.kl_teacher or "")
        if teacher or task.benchmark.kind == "entropy":
            means, scores[name].by_position = measure_entropy_and_kl(
                model, load_decoder(), teacher, task, responses[name]
            )
            scores[name].metrics |= means
    return scores
