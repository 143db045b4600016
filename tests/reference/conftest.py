"""These tests compare with PyTorch, `transformers` and TRL's templates, and download SmolLM2."""

import huggingface_hub
import jax
import pytest


@pytest.fixture(autouse=True)
def _enable_optimizations():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
