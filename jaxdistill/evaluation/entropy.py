"""Computes the model's entropy and its KL to a teacher, at each token of its responses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxdistill.data.packer_factory import create_packer
from jaxdistill.data.packing import Microbatch, TokenSequence
from jaxdistill.distributed.sharding import count_batch_shards, to_hosts
from jaxdistill.evaluation.task import BenchmarkTask, Responses
from jaxdistill.inference.model import InferenceModel
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.spec import ModelSpec
from jaxdistill.models.tokenizer import get_vocabulary_size
from jaxdistill.objectives.chunked_loss import ChunkedLossHead, LossInputs, TeacherStates
from jaxdistill.objectives.divergences import compute_eval_metrics
from jaxdistill.teachers import Teacher, Teachers, attach_teacher_states
from jaxdistill.utils.statistics import Estimate, estimate_mean

_MIN_ROW_LENGTH = 1024
_RESPONSES_PER_BATCH_SHARD = 256


def measure_entropy_and_kl(
    inference_model: InferenceModel,
    model: Decoder,
    teacher: ModelSpec | None,
    task: BenchmarkTask,
    responses: Responses,
) -> tuple[dict[str, Estimate], dict[str, list[float]]]:
    """Return the means over problems, and the means by response position, at temperature 1."""
    keys = [key for key in responses if key.part == 0]
    examples = [[_build_sequence(task.prompts[key.problem], responses[key]["ids"])] for key in keys]
    row_indices = np.array([key.problem for key in keys])
    prompt_lengths = np.array(list(map(len, task.prompts)))
    chip, mesh = inference_model.chip, inference_model.mesh
    head = ChunkedLossHead.for_chip(get_vocabulary_size(inference_model.chat.tokenizer), chip)
    packed_length = max(_MIN_ROW_LENGTH, *(len(example.ids) for [example] in examples))
    packer = create_packer(chip, count_batch_shards(mesh), packed_length, mesh.shape["tensor"])
    teachers: Teachers = {None: Teacher(lambda: teacher.load(jax.random.key(0)))} if teacher else {}
    batch_size, token_values = _RESPONSES_PER_BATCH_SHARD * packer.microbatch_size, []
    for start in range(0, len(examples), batch_size):
        microbatches = packer.pack(examples[start : start + batch_size]).microbatches
        teacher_batches = attach_teacher_states(microbatches, teachers, head, normalize=False)
        for host_batch, (_, batch, states) in zip(microbatches, teacher_batches, strict=True):
            values = to_hosts(_compute_token_metrics(head, model, batch, states))
            row_BT = row_indices[start + host_batch.sequence_BT]
            position_BT = host_batch.positions_BT + 1 - prompt_lengths[row_BT]
            values |= {"problem": row_BT, "position": position_BT}
            is_target_BT = host_batch.weight_BT > 0
            token_values.append({name: value_BT[is_target_BT] for name, value_BT in values.items()})
    tokens = jax.tree.map(lambda *parts: np.concatenate(parts), *token_values)
    problem = np.take(task.index.problem_indices, tokens.pop("problem"))
    position = tokens.pop("position")

    def compute_means(group: np.ndarray, name: str) -> np.ndarray:
        return np.bincount(group, tokens[name]) / np.bincount(group)

    by_position = {name: compute_means(position, name).round(5).tolist() for name in tokens}
    by_position["replies"] = np.bincount(position).tolist()
    return {name: estimate_mean(compute_means(problem, name)) for name in tokens}, by_position


def _build_sequence(prompt: list[int], response: list[int]) -> TokenSequence:
    ids = np.array(prompt + response, np.int32)
    return TokenSequence(ids, np.arange(len(ids)) >= len(prompt))


@functools.partial(jax.jit, static_argnames="head")
def _compute_token_metrics(
    head: ChunkedLossHead, model: Decoder, batch: Microbatch, teacher: TeacherStates | None
) -> dict[str, jax.Array]:
    hidden_BTD = model(batch.tokens_BT, batch.positions_BT, jnp.dtype(model.head_VD.dtype))
    inputs = LossInputs(hidden_BTD, model.head_VD, batch, teacher, key=jax.random.key(0))
    return head.map_targets(lambda targets: compute_eval_metrics(targets).metrics, inputs)
