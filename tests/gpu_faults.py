"""A fault for each stage of the GPU check to find. Each of its processes calls one of these as it starts."""

import os

import optax

from trainer.data.tasks import preference
from trainer.models.decoder import layer
from trainer.models.kernels import triton_attention, triton_products
from trainer.tokens.mask import CausalMask


def _keep_arguments(module, name, count):
    whole = getattr(module, name)
    setattr(module, name, lambda *arguments, **others: whole(*arguments[:count]))


def kernels():
    caps()
    product = triton_products.triton
    triton_products.triton = lambda rows, weights, *others: product(rows, weights[::-1], *others)


def trees():
    """The kernel lets an example see the ones before it in its row."""
    prepare = triton_attention.prepare

    def leaking(mask, window):
        keys = mask.keys._replace(end=mask.keys.is_real * mask.keys.end.shape[1])
        return prepare(CausalMask.between(mask.queries, keys), window)

    triton_attention.prepare = leaking


def caps():
    """The kernel knows nothing of sinks and caps."""
    _keep_arguments(triton_attention, "attend", 4)


def experts():
    """Two experts have each other's matrices."""
    product = triton_products.triton
    order = [1, 0, *range(2, 8)]
    triton_products.triton = lambda rows, weights, *others: product(rows, weights[order, ...], *others)


def offloading():
    """A row's stretches are put together in the wrong order."""
    in_blocks = layer.in_blocks
    layer.in_blocks = lambda x, size: in_blocks(x, size)[::-1]


def sampler():
    """Attention over the cache knows nothing of sinks and caps."""
    _keep_arguments(layer, "attend_to_cache", 4)


def resume():
    """Each process computes a little differently."""
    optax.clip_by_global_norm = lambda most: optax.scale(1 + os.getpid() % 1000 / 1000)


def dpo():
    """The reference scores the two completions in the wrong order, and the optimizer climbs."""
    scores = preference.completion_log_probs
    preference.completion_log_probs = lambda *arguments, **options: scores(*arguments, **options)[..., ::-1]
    optax.adamw = lambda learning_rate, weight_decay: optax.scale(learning_rate)
