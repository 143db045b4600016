"""Samples completions from a model with a paged KV cache, on the devices that train it."""

from jaxdistill.inference.engine import InferenceEngine
from jaxdistill.inference.model_runner import DecodeWeights
from jaxdistill.inference.request import Completion, Request
from jaxdistill.inference.sampling import SamplingParams

__all__ = ["Completion", "DecodeWeights", "InferenceEngine", "Request", "SamplingParams"]
