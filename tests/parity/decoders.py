"""Makes, loads and runs transformers' decoders, for the tests that compare ours with them."""

import copy

import numpy as np
import pytest

from tests.decoding import random_pairs
from tests.families import CASES
from tests.families.base import VOCAB
from trainer.core import trees

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PAIRS = random_pairs([(20, 12, 9), (3, 1, 7), (40, 30, 28)], VOCAB)
IDS = np.array([PAIRS[2][0]])
EAGER = {"attn_implementation": "eager"}  # The default, SDPA, ignores soft caps.


def perturb(model, only=""):
    """Makes norms, biases, adapters and stored buffers matter."""
    torch.manual_seed(0)
    stored = model.state_dict()
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *model.named_buffers()]:
            if only in name and name in stored and weight.is_floating_point():
                weight += 0.15 * torch.randn_like(weight)
    return model.eval()


def make(name, folder, **changes):
    """Saves a random model of the case with this name, and returns it."""
    case = CASES[name]
    config = transformers.AutoConfig.for_model(**copy.deepcopy(case.config | changes))
    torch.manual_seed(0)
    model = perturb(getattr(transformers, case.auto).from_config(config, **EAGER))
    for path, weight in model.named_parameters():
        weight.data += case.shifts.get(path.rpartition(".")[2], 0)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


def reload(folder, auto="AutoModelForCausalLM"):
    """Loads a checkpoint that must have every tensor of the model, and no other."""
    model, report = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not any(report.values()), report
    return model


def their_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


def with_trained_adapters(params):
    random = np.random.default_rng(0)
    flat = trees.flatten(params)
    ups = {path: random.normal(0, 0.1, flat[path].shape).astype(np.float32) for path in flat if "lora_B" in path}
    return trees.unflatten(flat | ups)
