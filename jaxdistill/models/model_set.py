"""The student and the teachers of a training run, before their weights load."""

import dataclasses
from collections.abc import Mapping

import jax
from jax.sharding import Mesh

from jaxdistill.config.common import ModelConfig
from jaxdistill.data.chat import ChatFormat
from jaxdistill.models.spec import ModelSpec
from jaxdistill.storage import hub
from jaxdistill.utils.prng import derive_purpose_key


@dataclasses.dataclass(frozen=True)
class ModelSet:
    student: ModelSpec
    teachers: Mapping[str | None, ModelSpec]  # by domain; one teacher may serve several
    chat: ChatFormat
    template_origin: str
    stop_token_ids: tuple[int, ...]
    seed: int

    @property
    def distinct_teachers(self) -> list[ModelSpec]:
        return list(dict.fromkeys(self.teachers.values()))

    @property
    def specs(self) -> list[ModelSpec]:
        return [self.student, *self.distinct_teachers]

    @property
    def mesh(self) -> Mesh:
        return self.student.abstract.head_VD.sharding.mesh  # type: ignore[attr-defined]

    def with_mesh(self, mesh: Mesh) -> "ModelSet":
        sharded = {spec: spec.with_mesh(mesh) for spec in self.specs}
        teachers = {domain: sharded[teacher] for domain, teacher in self.teachers.items()}
        return dataclasses.replace(self, student=sharded[self.student], teachers=teachers)

    def list_domains(self, teacher: ModelSpec) -> list[str | None]:
        return [domain for domain, spec in self.teachers.items() if spec is teacher]

    def list_downloads(self) -> list[hub.Download]:
        return [download for spec in self.specs for download in spec.list_downloads()]

    def shares_student_weights(self, teacher: ModelSpec) -> bool:
        """Return whether `teacher` is the frozen base of a LoRA student."""
        return bool(self.student.abstract.config.lora) and self._is_initial_student(teacher)

    def derive_weights_key(self, spec: ModelSpec) -> jax.Array:
        """A teacher that is configured like the student gets the student's random weights."""
        purpose = "student" if self._is_initial_student(spec) else spec.role
        return derive_purpose_key(self.seed, purpose)

    def _is_initial_student(self, spec: ModelSpec) -> bool:
        settings = spec.config.model_dump(include=set(ModelConfig.model_fields))
        return settings == self.student.config.model_dump()
