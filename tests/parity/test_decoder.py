"""Every decoder family against transformers."""

import jax
import numpy as np
import pytest

from tests.decoding import load, logits_of, pack, random_pairs, shapes_of
from trainer.core import trees
from trainer.models import Decoder, RewardModel
from trainer.models.decoder.drawing import Distribution

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

VOCAB = 50
SIZE = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZE |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
LLAMA = SIZE | {"model_type": "llama", "intermediate_size": 48, "num_key_value_heads": 2}
STRETCHED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
CONFIGS = {
    "llama": LLAMA
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 5, "head_dim": 16},
    "qwen2": LLAMA
    | WINDOWED
    | {"model_type": "qwen2", "max_position_embeddings": 128, "rope_parameters": STRETCHED | {"rope_type": "yarn"}},
    "qwen3": LLAMA | WINDOWED | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "gemma3": LLAMA
    | {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 9},
    "gpt2": SIZE | {"model_type": "gpt2", "n_positions": 128},
}
# Three attention blocks, with a pair across their borders.
PAIRS = random_pairs([(20, 12, 9), (3, 1, 7), (40, 30, 28)], VOCAB)
BATCH = pack([PAIRS], 160)
IDS = np.array([PAIRS[2][0]])


def perturb(model, only=""):
    """Makes norms, biases and adapters matter."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if only in name:
                weight += 0.15 * torch.randn_like(weight)
    return model.eval()


def make(family, folder):
    torch.manual_seed(0)
    model = perturb(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIGS[family])))
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


def reload(folder, auto=transformers.AutoModelForCausalLM):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def their_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


def their_log_probs(model):
    """Each completion on its own, unpacked."""
    pieces = []
    for prompt, *completions in PAIRS:
        for completion in completions:
            logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            pieces.append(logits.log_softmax(-1)[range(len(completion)), completion])
    return torch.cat(pieces)


@pytest.mark.parametrize("family", CONFIGS)
def test_packed_scores_gradients_and_export_match(family, tmp_path):
    theirs = make(family, tmp_path / "source")
    expected = their_log_probs(theirs)
    expected.mean().backward()
    model = Decoder(pretrained=str(tmp_path / "source"))
    params = load(model)

    def mean_log_prob(params):
        log_probs = model.apply({"params": params}, BATCH).scores.log_prob
        return log_probs.sum() / len(expected), log_probs

    grads, log_probs = jax.jit(jax.grad(mean_log_prob, has_aux=True))(params)
    np.testing.assert_allclose(np.asarray(log_probs)[BATCH["labels"] >= 0], expected.detach(), atol=2e-5)

    model.export(params, tmp_path / "export")
    np.testing.assert_array_equal(their_logits(reload(tmp_path / "export")), their_logits(theirs))
    # Exported as if they were weights, the gradients arrive in transformers' own layout.
    model.export(grads, tmp_path / "grads")
    ours = dict(reload(tmp_path / "grads").named_parameters())
    for name, weight in theirs.named_parameters():
        np.testing.assert_allclose(ours[name].detach(), weight.grad, atol=2e-6, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("family", ["gemma3", "mixtral", "gpt2"])
def test_greedy_sampling_matches_token_for_token(family, tmp_path):
    """Groups of two pass through three slots. Gemma's window of five slides from the prompt into the completion."""
    theirs = make(family, tmp_path)
    prompts = [prompt for prompt, _, _ in PAIRS]

    def continuation(prompt, end):
        ids = torch.tensor([prompt])
        output = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, eos_token_id=end)
        return output[0, len(prompt) :].tolist()

    end = continuation(prompts[0], VOCAB)[4]
    model = Decoder(pretrained=str(tmp_path))
    ours = model.sampler(end_ids=[end], max_new_tokens=12, batch_size=3)(load(model), prompts, n=2)
    assert [each.ids for each in ours] == [ids for prompt in prompts for ids in [continuation(prompt, end)] * 2]


@pytest.mark.parametrize(
    "filters",
    [{"top_k": 7}, {"top_k": 5000}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 40, "top_p": 0.8, "min_p": 0.1}],
)
def test_the_filters_leave_the_distribution_that_those_of_transformers_do(filters):
    logits = 2 * np.random.default_rng(0).standard_normal((16, 1000), np.float32)
    if list(filters) == ["top_k"]:
        logits = logits.round(1)  # Both keep all tokens that tie with the last.
    kinds = {"top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper", "min_p": "MinPLogitsWarper"}
    theirs = transformers.TemperatureLogitsWarper(0.7)(None, torch.tensor(logits))
    for name, value in filters.items():
        theirs = getattr(transformers, kinds[name])(value)(None, theirs)
    ours = jax.jit(Distribution(temperature=0.7, **filters).filtered)(logits)
    np.testing.assert_array_equal(np.isfinite(ours), theirs.isfinite())
    np.testing.assert_allclose(jax.nn.softmax(ours), theirs.softmax(-1), atol=1e-6)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights_give_the_same_logits(name, hub_model):
    model = Decoder(pretrained=hub_model(name))
    ids = transformers.AutoTokenizer.from_pretrained(name)(["The capital of France is Paris, on the Seine."]).input_ids
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids)
    params = model.initial_weights().transform({"params": shapes_of(model)})["params"]
    np.testing.assert_allclose(logits_of(model, params, ids), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("num_experts", [None, 4])
def test_a_model_from_scratch_exports(num_experts, tmp_path):
    model = Decoder(width=32, depth=2, key_heads=2, num_experts=num_experts)
    params = load(model)
    model.export(params, tmp_path)
    np.testing.assert_allclose(logits_of(model, params, IDS), their_logits(reload(tmp_path)), atol=1e-5)


def with_trained_adapters(params):
    random = np.random.default_rng(0)
    flat = trees.flatten(params)
    ups = {path: random.normal(0, 0.1, flat[path].shape).astype(np.float32) for path in flat if "lora_B" in path}
    return trees.unflatten(flat | ups)


@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
def test_peft_loads_our_adapter_and_transformers_the_merged_model(family, tmp_path):
    theirs = make(family, tmp_path / "base")
    before = their_logits(theirs)
    model = Decoder(pretrained=str(tmp_path / "base"), lora_rank=4, lora_alpha=6)
    params = with_trained_adapters(load(model))
    ours = logits_of(model, params, IDS)
    model.export(params, tmp_path / "export")
    assert np.abs(ours - before).max() > 0.1
    np.testing.assert_allclose(ours, their_logits(reload(tmp_path / "export")), atol=2e-5)
    adapted = peft.PeftModel.from_pretrained(theirs, tmp_path / "export" / "adapter")
    np.testing.assert_allclose(ours, their_logits(adapted), atol=2e-5)


def test_training_continues_from_a_peft_adapter(tmp_path):
    make("llama", tmp_path / "base")
    settings = peft.LoraConfig(r=4, lora_alpha=3, use_rslora=True, target_modules=["q_proj", "down_proj"])
    theirs = perturb(peft.get_peft_model(reload(tmp_path / "base"), settings), only="lora_")
    theirs.save_pretrained(tmp_path / "adapter")
    model = Decoder(pretrained=str(tmp_path / "adapter"))
    params = load(model)
    np.testing.assert_allclose(logits_of(model, params, IDS), their_logits(theirs), atol=2e-5)
    trained = sum(leaf.size for path, leaf in trees.flatten(params).items() if not model.is_frozen(path))
    assert trained == theirs.get_nb_trainable_parameters()[0]


def test_rewards_match_the_exported_classifier_and_adapter(tmp_path):
    make("llama", tmp_path / "base")
    model = RewardModel(pretrained=str(tmp_path / "base"), lora_rank=4)
    params = with_trained_adapters(load(model))
    pairs = [(prompt, [*chosen, 2], [*rejected, 2]) for prompt, chosen, rejected in PAIRS[:2]]
    rewards = jax.jit(model.apply)({"params": params}, pack([pairs, []], 64)).rewards
    model.export(params, tmp_path / "export")
    auto = transformers.AutoModelForSequenceClassification
    base = auto.from_pretrained(tmp_path / "base", num_labels=1, pad_token_id=None)
    for theirs in [
        reload(tmp_path / "export", auto),
        peft.PeftModel.from_pretrained(base, tmp_path / "export/adapter"),
    ]:
        expected = [[their_logits(theirs, [prompt + end]).item() for end in ends] for prompt, *ends in pairs]
        np.testing.assert_allclose(rewards, [expected, np.zeros((2, 2))], atol=1e-5)
