import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

from benchmarks import torch_hpd
from jaxdistill.config.common import ModelConfig
from jaxdistill.models.safetensors_io import save_weights
from jaxdistill.models.spec import ModelSpec
from jaxdistill.models.weights import replace_weights
from jaxdistill.storage.resolved_inputs import ResolvedInputs
from jaxdistill.teachers import Teacher
from jaxdistill.training import train
from jaxdistill.training.exporting import export
from tests import builders
from tests.test_objectives import CASE, EXPERT, SAMPLED, STUDENT, TEACHER

pytestmark = pytest.mark.usefixtures("mesh")

KEY = jax.random.key(0)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
FAMILIES = {
    "llama": {"tie_word_embeddings": False},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama3": {"rope_scaling": LLAMA3, "rope_theta": 500.0, "head_dim": 32},
    "deepseek-coder": {"rope_scaling": {"type": "linear", "factor": 4.0}, "num_key_value_heads": 8},
    "qwen2": {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": False},
    "qwen2-window": {
        "model_type": "qwen2",
        "sliding_window": 8,
        "use_sliding_window": True,
        "max_window_layers": 1,
    },
    "mistral": {"model_type": "mistral", "sliding_window": 11, "tie_word_embeddings": False},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 7,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "qwen3-yarn": {"model_type": "qwen3", "head_dim": 16, "rope_scaling": YARN},
    "yarn-ramp": {
        "head_dim": 32,
        "rope_scaling": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
    },
    "yarn-mscale": {"head_dim": 16, "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "yarn-implicit-factor": {"head_dim": 16, "rope_scaling": YARN | {"factor": None}},
}
# Only the global layers are scaled.
FAMILIES["gemma3-yarn"] = FAMILIES["gemma3"] | {"rope_scaling": YARN | {"attention_factor": 1.3}}


def load_reference_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def compute_logits(name, tokens):
    config = ModelConfig(model=str(name))
    spec = ModelSpec.resolve("student", config, jnp.float32, ResolvedInputs())
    model = spec.with_mesh(builders.make_mesh()).load(KEY)
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    return jax.jit(lambda m: m(tokens, positions, jnp.float32) @ m.head_VD.T)(model)


def assert_same_logits(actual, model, tokens):
    with torch.no_grad():
        expected = model(torch.tensor(tokens)).logits.numpy()
    assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()


def save_random_model(directory, family, **overrides):
    config = transformers.AutoConfig.for_model(
        **builders.make_model_config(**copy.deepcopy(FAMILIES[family]), **overrides)
    )
    return save_random_weights(directory, config)


def save_random_weights(directory, config, **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():  # so that norms and biases matter
        torch.nn.init.normal_(weight, mean="norm" in name, std=0.2)
    model.save_pretrained(directory, max_shard_size="50KB", **options)
    builders.make_tokenizer().save_pretrained(directory)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_those_of_transformers(tmp_path, family):
    model = save_random_model(tmp_path, family)
    tokens = np.random.default_rng(0).integers(320, size=(2, 96))
    assert_same_logits(compute_logits(tmp_path, tokens), model, tokens)


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("name", ["SmolLM2-135M", "SmolLM2-360M-Instruct"])
def test_logits_of_the_real_smollm2(name):
    name = f"HuggingFaceTB/{name}"
    text = "A small model can learn much of what a large one knows, token by token. " * 6
    tokens = np.array([transformers.AutoTokenizer.from_pretrained(name).encode(text)[:96]])
    assert_same_logits(compute_logits(name, tokens), load_reference_model(name), tokens)


@pytest.mark.parametrize(
    "families",
    [("llama", "qwen3"), ("gemma3", "mistral"), ("qwen3-yarn", "gemma3-yarn")],
    ids="-".join,
)
def test_packed_step_matches_pytorch_in_loss_gradient_and_metrics(configure, tmp_path, families):
    student = save_random_model(tmp_path / "student", families[0])
    teacher = save_random_model(tmp_path / "teacher", families[1], hidden_size=48, vocab_size=328)
    model_overrides = (f"{role}.model={tmp_path / role}" for role in ("student", "teacher"))
    job = builders.make_job(
        configure(*model_overrides, "objective.name=kd", "data.system_prompt=one two three")
    )
    examples = [job.datasets.splits.train[0][row].example for row in range(6)]
    microbatches = job.packer.pack(examples).microbatches
    models = (
        job.models.student.load(KEY),
        {None: Teacher(lambda: job.models.teachers[None].load(KEY))},
    )
    gradient, metrics = job.train_step.compute_gradient(*models, microbatches, KEY)
    eval_metrics = job.train_step.evaluate(*models, microbatches)

    def compute_log_probs(model):
        rows = [
            model(torch.tensor(ids[None, :-1])).logits[0, mask[1:]] for [(ids, mask)] in examples
        ]
        return torch.cat(rows)[:, : len(job.models.chat.tokenizer)].log_softmax(-1)

    log_q, log_p = compute_log_probs(student), compute_log_probs(teacher).detach()
    loss = torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    loss.backward()
    response_ids = torch.tensor(np.concatenate([ids[mask] for [(ids, mask)] in examples])).long()
    expected = {
        "kl": loss.item(),
        "reverse_kl": (log_q.exp() * (log_q - log_p)).sum(-1).mean().item(),
        "entropy": torch.distributions.Categorical(logits=log_q).entropy().mean().item(),
        "nll": torch.nn.functional.nll_loss(log_q, response_ids).item(),
    }
    assert eval_metrics == pytest.approx(expected, rel=1e-5)
    assert metrics == pytest.approx({"loss": expected["kl"], "nll": expected["nll"]}, rel=1e-5)
    save_weights(replace_weights(models[0], gradient), tmp_path, jnp.float32)
    expected_gradient = {name: weight.grad.numpy() for name, weight in student.named_parameters()}
    chex.assert_trees_all_close(builders.read_weights(tmp_path), expected_gradient, atol=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_transformers_loads_an_export_and_chats_with_it(configure, tmp_path, tied):
    base = builders.write_model(
        tmp_path / "base", builders.make_tokenizer(template=None), tie_word_embeddings=tied
    )
    data = builders.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "up", "response": "red cat"}])
    settings = f"student.model={base}", f"data.train={data}", f"data.eval={data}", "train.steps=40"
    result = train(configure(*settings, "objective.name=sft", "train.eval_every=40"))

    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        result.model_dir, output_loading_info=True
    )
    assert not any(loading_info.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model_dir)
    question = [{"role": "user", "content": "up"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=10, do_sample=False)
    assert tokenizer.decode(tokens[0, -3:]) == "red cat<|im_end|>"
    assert_same_logits(compute_logits(result.model_dir, tokens.numpy()), model, tokens.numpy())
    # The exported weights reproduce the NLL of the run's last evaluation.
    logits = model(tokens).logits[0, -4:-1, : len(tokenizer)]
    nll = torch.nn.functional.cross_entropy(logits, tokens[0, -3:]).item()
    assert nll == pytest.approx(result.metrics[-1]["eval/nll"], abs=1e-5)

    torch.manual_seed(0)
    sampling_options = {
        "do_sample": True,
        "temperature": 100.0,
        "top_k": 0,
        "num_return_sequences": 500,
    }
    assert len(tokenizer) < model.config.vocab_size
    assert model.generate(**prompt, max_new_tokens=2, **sampling_options).max() < len(tokenizer)


def save_gemma_with_a_vision_tower(directory, **options):
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(
        text_config=builders.make_model_config(**copy.deepcopy(FAMILIES["gemma3"])),
        vision_config=sizes | {"image_size": 4, "patch_size": 2},
        mm_tokens_per_image=4,
    )
    return save_random_weights(directory, config, **options)


@pytest.mark.parametrize("save_original_format", [True, False])
def test_multimodal_gemma_logits_equal_those_of_transformers(tmp_path, save_original_format):
    model = save_gemma_with_a_vision_tower(tmp_path, save_original_format=save_original_format)
    tokens = np.random.default_rng(0).integers(320, size=(2, 96))
    assert_same_logits(compute_logits(tmp_path, tokens), model, tokens)


def test_multimodal_gemma_exports_as_a_text_model_and_as_an_adapter(configure, tmp_path, capsys):
    base = save_gemma_with_a_vision_tower(tmp_path / "base")
    settings = (
        "objective.name=sft",
        "teacher=null",
        "data.eval=null",
        "train.steps=2",
        "lora.rank=2",
    )
    result = train(configure(f"student.model={tmp_path}/base", *settings))
    assert "without its vision tower" in " ".join(capsys.readouterr().out.split())
    merged, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        result.model_dir, output_loading_info=True
    )
    assert isinstance(merged, transformers.Gemma3ForCausalLM)
    assert not any(loading_info.values())
    tokens = np.random.default_rng(0).integers(320, size=(2, 96))
    logits = compute_logits(result.model_dir, tokens)
    assert_same_logits(logits, merged, tokens)
    with pytest.raises(AssertionError):
        assert_same_logits(logits, base, tokens)
    adapted = peft.PeftModel.from_pretrained(base, export(tmp_path / "run", adapter=True))
    assert_same_logits(logits, adapted, tokens)


@pytest.mark.parametrize("stored", ["same-head", "new-rows", "head-only"])
def test_a_tied_config_with_a_stored_head_loads_as_in_transformers(tmp_path, stored):
    builders.write_model(tmp_path, builders.make_tokenizer())
    builders.write_head(tmp_path, np.s_[-3:] if stored == "new-rows" else None)
    if stored == "head-only":
        weights = builders.read_weights(tmp_path)
        del weights["model.embed_tokens.weight"]
        safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    tokens = np.random.default_rng(0).integers(320, size=(2, 96))
    assert_same_logits(compute_logits(tmp_path, tokens), load_reference_model(tmp_path), tokens)


ADAPTERS = {
    "plain": ("llama3", {"target_modules": ["q_proj", "v_proj"]}),
    "rslora-patterns": (
        "llama3",
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3}},
    ),
    "one-layer": ("llama3", {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
    "dora": ("llama3", {"use_dora": True}),
    "biases": ("llama-biases", {"bias": "all"}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-embeddings": ("llama3", {"target_modules": ["embed_tokens"]}),
    "tied-head": ("llama3", {"target_modules": ["lm_head"]}),
    "saved-modules": ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "tied-saved-embeddings": ("llama3", {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-head": ("llama3", {"modules_to_save": ["lm_head"]}),
    "ensure-tying": ("llama3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "ensure-lora-tying": (
        "llama3",
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "vision-tower": (None, {"target_modules": ["q_proj"]}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_beside_base_weights_loads_as_in_transformers(tmp_path, adapter):
    family, settings = ADAPTERS[adapter]
    base = (
        save_random_model(tmp_path, family) if family else save_gemma_with_a_vision_tower(tmp_path)
    )
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(base, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    tokens = np.random.default_rng(0).integers(320, size=(2, 96))
    logits = compute_logits(tmp_path, tokens)
    assert_same_logits(logits, model, tokens)
    if adapter != "dora":  # `transformers` does not load its magnitudes; PEFT does
        assert_same_logits(logits, load_reference_model(tmp_path), tokens)


def test_pytorch_baseline_computes_the_authors_hpd_loss(monkeypatch):
    rows = np.array(CASE["is_target"])
    monkeypatch.setattr(torch, "multinomial", lambda *_: torch.tensor(SAMPLED[rows, None]))
    loss, _ = torch_hpd.compute_hpd_loss(
        *(torch.tensor(x[rows]) for x in (STUDENT, TEACHER, EXPERT))
    )
    assert loss.mean().item() == pytest.approx(CASE["loss"], abs=1e-6)
