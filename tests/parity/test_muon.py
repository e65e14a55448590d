"""Muon on a stack of layers, against torch's on each layer's matrix."""

import numpy as np
import pytest

from tests.test_optim import ours_and_inputs
from trainer import optim

torch = pytest.importorskip("torch")


def test_muon_moves_each_layer_as_torch_does():
    # With Nesterov's momentum, optax corrects for the start of the average and torch does not.
    name, options = "layers.up.weight", {"weight_decay": 0.1, "nesterov": False}
    ours, params, gradients = ours_and_inputs(optim.muon(0.02, **options), {name: (2, 48, 16)})
    layers = [torch.nn.Parameter(torch.tensor(matrix)) for matrix in params[name]]
    optimizer = torch.optim.Muon(layers, lr=0.02, adjust_lr_fn="match_rms_adamw", **options)
    for grads in gradients:
        for layer, grad in zip(layers, grads[name], strict=True):
            layer.grad = torch.tensor(grad)
        optimizer.step()
    theirs = np.stack([layer.detach().numpy() for layer in layers])
    error = np.linalg.norm(ours[name] - theirs) / np.linalg.norm(theirs - params[name])
    assert error < 0.02  # torch orthogonalizes in bfloat16.
