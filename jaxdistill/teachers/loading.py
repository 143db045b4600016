"""Loads a run's teachers, each with its cache and its prompts."""

from collections.abc import Mapping

from jaxdistill.distributed.hardware import Chip
from jaxdistill.distributed.parallel_plan import ParallelPlan
from jaxdistill.inference.scheduler_config import round_up_to_bucket
from jaxdistill.kernels.attention import get_length_multiple, supports_prefix_sharing
from jaxdistill.models.decoder import Decoder
from jaxdistill.models.lora import get_base_model
from jaxdistill.models.model_set import ModelSet
from jaxdistill.models.spec import ModelSpec
from jaxdistill.teachers.batches import Teachers
from jaxdistill.teachers.cache_planning import CachePlans
from jaxdistill.teachers.cache_store import CacheStore
from jaxdistill.teachers.prompt_substitution import PromptSubstitution
from jaxdistill.teachers.prompts import TeacherPrompts
from jaxdistill.teachers.teacher import Teacher
from jaxdistill.utils.arithmetic import ceil_div


def load_teachers(
    models: ModelSet,
    student: Decoder,
    cache_plans: CachePlans,
    prompts: Mapping[str, TeacherPrompts],
    chip: Chip,
    plan: ParallelPlan,
) -> Teachers:
    """Load the teachers in `cache_plans`, which has either all of them or none."""
    multiple = get_length_multiple(chip, plan.packed_length, plan.shape.tensor)

    def load_teacher(spec: ModelSpec, store: CacheStore | None) -> Teacher:
        substitution = None
        if spec.role in prompts:
            substitution = PromptSubstitution(
                prompts[spec.role].list_segments,
                lambda token_count: multiple * round_up_to_bucket(ceil_div(token_count, multiple)),
                supports_prefix_sharing(chip),
            )
        if models.shares_student_weights(spec):
            base = get_base_model(student)
            return Teacher(lambda: base, store, substitution)
        key, offload = models.derive_weights_key(spec), plan.offloads_teachers
        load_model, load_head = lambda: spec.load(key), lambda: spec.load_head(key)
        return Teacher(load_model, store, substitution, load_head, offload)

    loaded = {spec: load_teacher(spec, store) for spec, (store, _) in cache_plans.items()}
    return {domain: loaded[spec] for domain, spec in models.teachers.items() if loaded}
