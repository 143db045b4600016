"""Batch generation: writes a model's completions for a file of prompts."""

from jaxdistill.config.generation import GenerationConfig
from jaxdistill.generation.run import GenerationResult, generate

__all__ = ["GenerationConfig", "GenerationResult", "generate"]
