"""Computes a teacher's states for each microbatch, or reads them from its cache."""

from jaxdistill.teachers.batches import TeacherBatch, Teachers, attach_teacher_states
from jaxdistill.teachers.teacher import Teacher

__all__ = ["Teacher", "TeacherBatch", "Teachers", "attach_teacher_states"]
