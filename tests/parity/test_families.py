"""Every case in `tests/families/` against transformers.

CI runs the checks that a case names in `in_ci`. To run all checks of one case, give its name in brackets:

    .venv-parity/bin/python -m pytest tests/parity/test_families.py -m "" -k "[qwen3]"
"""

import concurrent.futures
import multiprocessing

import jax
import numpy as np
import pytest

from tests.decoding import load, logits_of, pack
from tests.families import CASES
from tests.families.base import VOCAB
from tests.forests import numbered, tree_rows
from tests.parity.decoders import EAGER, IDS, PAIRS, make, reload, their_logits, with_trained_adapters
from tests.scoring import score_and_export, use_devices
from trainer.models import Decoder, RewardModel
from trainer.tokens.layout import pair_layout

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def for_each_case(check):
    marks = {name: () if check in case.in_ci else pytest.mark.slow for name, case in CASES.items()}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in CASES])


# They share the start of the longest prompt, to three depths. Phi-3's `longrope` keeps the shorter ones apart.
FOREST = [
    *PAIRS,
    (IDS[0, :30].tolist(), [7, 8, 9], [7]),
    ([*IDS[0, :11], 3], [4], [5, 6]),
    ([*IDS[0, :11], 4], [4], [6]),
]


def as_trees(folder, width, **options):
    switches = Decoder(pretrained=str(folder)).length_switches()
    return tree_rows(numbered(pair_layout(*pair) for pair in FOREST), width, length_switches=switches, **options)


def their_scores(model, batch):
    """Each completion on its own, unpacked."""
    logits, labels = [], []
    for prompt, *completions in (FOREST[number] for number in batch["example_ids"][batch["example_mask"]]):
        for completion in completions:
            logits.append(model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1])
            labels += completion
    logits = torch.cat(logits)
    return {"log_prob": logits.log_softmax(-1)[range(len(labels)), labels], "logsumexp": logits.logsumexp(-1)}


def compare(name, theirs, batch, scores, folder):
    """Checks what `score_and_export` returned and wrote."""
    np.testing.assert_array_equal(their_logits(reload(folder / "weights", CASES[name].auto)), their_logits(theirs))
    # In float32, transformers' own rounding of a recurrence's gradient is twice ours, and takes up the tolerance.
    expected = their_scores(theirs.double() if name == "qwen3_5_text" else theirs, batch)
    for kind, values in expected.items():
        np.testing.assert_allclose(scores[kind], values.detach(), atol=2e-5, err_msg=kind)

    expected["log_prob"].mean().backward()
    grads = dict(reload(folder / "grads", CASES[name].auto).named_parameters())
    for path, weight in theirs.named_parameters():
        if weight.grad is None:  # Text doesn't reach it, so it either got no gradient or was copied from the source.
            assert not grads[path].any() or grads[path].equal(weight), path
        else:
            np.testing.assert_allclose(grads[path].detach(), weight.grad, atol=2e-6, rtol=1e-4, err_msg=path)


@for_each_case("scores")
def test_packed_scores_gradients_and_export(name, tmp_path):
    """The row is a tree that is three attention blocks long, with pairs across their borders."""
    theirs = make(name, tmp_path / "source")
    batch = as_trees(tmp_path / "source", 190)
    assert batch["uses"].max() > 1
    compare(name, theirs, batch, score_and_export(tmp_path / "source", batch, tmp_path), tmp_path)


@pytest.fixture(scope="module")
def eight_devices():
    """One process for all cases. JAX can't change its number of devices once it has started."""
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, initializer=use_devices, initargs=(8,)) as process:
        yield process


@for_each_case("mesh")
def test_the_same_on_a_mesh(name, eight_devices, tmp_path):
    """Under `sp`, the longest pair's second completion is on another device than its prompt."""
    theirs = make(name, tmp_path / "source")
    batch = as_trees(tmp_path / "source", 128, shards=4)
    assert batch["uses"].max() > 1
    scores = eight_devices.submit(score_and_export, tmp_path / "source", batch, tmp_path, **CASES[name].mesh)
    compare(name, theirs, batch, scores.result(), tmp_path)


@for_each_case("logits")
def test_logits(name, tmp_path):
    theirs = make(name, tmp_path)
    model = Decoder(pretrained=str(tmp_path))
    np.testing.assert_allclose(logits_of(model, load(model), IDS), their_logits(theirs), atol=2e-5)


@for_each_case("sampling")
def test_greedy_sampling(name, tmp_path):
    """Groups of two pass through three slots. A short window slides from the prompt into the completion."""
    theirs = make(name, tmp_path)
    prompts = [prompt for prompt, _, _ in PAIRS]

    def continuation(prompt, end):
        ids = torch.tensor([prompt])
        output = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, eos_token_id=end)
        return output[0, len(prompt) :].tolist()

    endless = [continuation(prompt, VOCAB) for prompt in prompts]
    assert len({token for ids in endless for token in ids[1:]}) > len(prompts), "The model only repeats itself."
    end = endless[0][4]
    model = Decoder(pretrained=str(tmp_path))
    ours = model.sampler(end_ids=[end], max_new_tokens=12, batch_size=3)(load(model), prompts, n=2)
    assert [each.ids for each in ours] == [ids for prompt in prompts for ids in [continuation(prompt, end)] * 2]


@for_each_case("lora")
def test_lora_loads_in_peft_and_merged_in_transformers(name, tmp_path):
    theirs = make(name, tmp_path / "base")
    before = their_logits(theirs)
    model = Decoder(pretrained=str(tmp_path / "base"), lora_rank=4, lora_alpha=6)
    params = with_trained_adapters(load(model))
    ours = logits_of(model, params, IDS)
    model.export(params, tmp_path / "export")
    assert np.abs(ours - before).max() > 0.1
    np.testing.assert_allclose(ours, their_logits(reload(tmp_path / "export", CASES[name].auto)), atol=2e-5)
    adapted = peft.PeftModel.from_pretrained(theirs, tmp_path / "export" / "adapter")
    np.testing.assert_allclose(ours, their_logits(adapted), atol=2e-5)


@for_each_case("rewards")
def test_rewards_of_the_export_and_its_adapter(name, tmp_path):
    """Where transformers has no classifier for a family, it loads the body, and the head is applied by hand."""
    config, export = make(name, tmp_path / "base").config, tmp_path / "export"
    model = RewardModel(pretrained=str(tmp_path / "base"), lora_rank=4)
    params = with_trained_adapters(load(model))
    pairs = [(prompt, [*chosen, 2], [*rejected, 2]) for prompt, chosen, rejected in PAIRS[:2]]
    rewards = jax.jit(model.apply)({"params": params}, pack([pairs, []], 64)).rewards
    model.export(params, export)
    assert model.check_export(params, export) == 0

    def check(reward_of):
        expected = [[reward_of([prompt + end]).item() for end in ends] for prompt, *ends in pairs]
        np.testing.assert_allclose(rewards, [expected, np.zeros((2, 2))], atol=1e-5)

    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        body, report = transformers.AutoModel.from_pretrained(export, output_loading_info=True, **EAGER)
        assert model.family.classifier is None and list(report.pop("unexpected_keys")) == ["score.weight"]
        assert not any(report.values()), report
        head = torch.tensor(np.asarray(params["score"]["weight"]))
        check(lambda ids: head @ body(torch.tensor(ids)).last_hidden_state[0, -1])
        return
    merged = reload(export, "AutoModelForSequenceClassification")
    assert merged.config.architectures == [type(merged).__name__]
    check(lambda ids: their_logits(merged, ids))
    base = type(merged).from_pretrained(tmp_path / "base", config=merged.config, **EAGER)
    adapted = peft.PeftModel.from_pretrained(base, export / "adapter")
    check(lambda ids: their_logits(adapted, ids))
