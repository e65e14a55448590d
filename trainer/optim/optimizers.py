"""The public optimizers, and how their patterns choose parameters."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from trainer.core import trees
from trainer.errors import ConfigError, suggest
from trainer.optim.quantized_adam import scale_by_adam_8bit

_STACKABLE_MATRICES = ("weight", "w1", "w2", "w3", "lora_A", "lora_B")
_HEADS = ("head", "lm_head", "classifier", "score", "qa_outputs")
_ADAMW_UPDATE_RMS = 0.2


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    rate_factors: Mapping[str, float] | None = None,
    weight_decay: float | Mapping[str, float] = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    """AdamW whose learning rate and weight decay can differ between parameters.

    Args:
        learning_rate: A number, or a function of the step.
        rate_factors: Multiples of the learning rate, by pattern. Other parameters get the rate itself.
        weight_decay: One number for all parameters, or numbers by pattern; other parameters then don't decay. As in
            torch, it is multiplied by the parameter's learning rate.
        b1: The decay of the gradients' moving average.
        b2: The decay of the squared gradients' moving average.
        eps: Added to the denominator.

    Returns:
        The optimizer. Its `init` raises a `ConfigError` for a pattern that applies to no parameter.

    Example:
        >>> optimizer = trainer.optim.adamw(1e-4, rate_factors={"head": 10}, weight_decay={"*": 0.1, "*.bias": 0})
    """
    return _with_rates(optax.scale_by_adam(b1, b2, eps), learning_rate, rate_factors, weight_decay)


def adamw_8bit(
    learning_rate: optax.ScalarOrSchedule,
    *,
    rate_factors: Mapping[str, float] | None = None,
    weight_decay: float | Mapping[str, float] = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    """`adamw` with a state of two bytes for each weight, in place of eight.

    The moments are rounded at random, without bias. The draws depend only on the step and the weight's position, so a
    run resumes bit for bit. Vectors, and arrays of fewer than 4,096 weights, keep float32 moments.

    Args:
        learning_rate: A number, or a function of the step.
        rate_factors: Multiples of the learning rate, by pattern. Other parameters get the rate itself.
        weight_decay: One number for all parameters, or numbers by pattern, as in `adamw`.
        b1: The decay of the gradients' moving average.
        b2: The decay of the squared gradients' moving average. It must be above the square of `b1`.
        eps: Added to the denominator.

    Returns:
        The optimizer. Its `init` raises a `ConfigError` for a pattern that applies to no parameter.

    Example:
        >>> state = trainer.optim.adamw_8bit(1e-4).init({"kernel": jnp.zeros((1000, 1000))})
        >>> round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e6, 2)
        2.01
    """
    return _with_rates(scale_by_adam_8bit(b1, b2, eps), learning_rate, rate_factors, weight_decay)


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    adamw_for: Sequence[str] = (),
    rate_factors: Mapping[str, float] | None = None,
    weight_decay: float | Mapping[str, float] = 0.0,
    momentum: float = 0.95,
    nesterov: bool = True,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    """Muon for the matrices of the hidden layers, and AdamW for the rest.

    Muon takes the weights of `models.layers.Linear`, of experts and of LoRA's two factors, one layer and one expert at
    a time, and each two-dimensional `kernel` of Flax. It leaves out whatever lies in a module with `norm` or `embed` in
    its name, and the modules named `head`, `lm_head`, `classifier`, `score` or `qa_outputs`.

    Its update of an `[m, n]` matrix is scaled by `0.2 * sqrt(max(m, n))`, to about the size of AdamW's. So a learning
    rate and a weight decay that suit AdamW suit both.

    Args:
        learning_rate: A number, or a function of the step.
        adamw_for: Patterns of more parameters to leave to AdamW, such as an output layer with another name.
        rate_factors: Multiples of the learning rate, by pattern. Other parameters get the rate itself.
        weight_decay: One number for all parameters, or numbers by pattern, as in `adamw`.
        momentum: The decay of Muon's moving average of the gradients.
        nesterov: Whether Muon uses Nesterov's momentum.
        b1: The decay of AdamW's moving average of the gradients.
        b2: The decay of AdamW's moving average of the squared gradients.
        eps: Added to AdamW's denominator.

    Returns:
        The optimizer. Its `init` raises a `ConfigError` if a pattern applies to no parameter, or Muon to none.

    Example:
        >>> optimizer = trainer.optim.muon(3e-4, adamw_for=["output"], weight_decay=0.1)
    """
    if isinstance(adamw_for, str):
        raise ConfigError(f"adamw_for must be a list of patterns, such as [{adamw_for!r}].")

    def label(path: str, leaf: jax.Array) -> str:
        return "muon" if _is_hidden_matrix(path, leaf.shape) and not trees.matches(path, adamw_for) else "adamw"

    def labels(params: optax.Params) -> optax.Params:
        paths = trees.named_leaves(params)
        _check_patterns("adamw_for", adamw_for, paths)
        if not any(label(path, leaf) == "muon" for path, leaf in paths.items()):
            raise ConfigError("optimizer: no trained parameter is a hidden layer's matrix, so Muon has nothing to do.")
        return _map_by_path(label, params)

    # The axes before the last two count the layers and experts. Neither step depends on which of the two is the input.
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    orthogonalize = optax.contrib.scale_by_muon(
        beta=momentum, nesterov=nesterov, weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: last_two, tree)
    )
    rescale = optax.stateless_with_tree_map(lambda x, _: x * _ADAMW_UPDATE_RMS * math.sqrt(max(x.shape[-2:])))
    both = {"muon": optax.chain(orthogonalize, rescale), "adamw": optax.scale_by_adam(b1, b2, eps)}
    return _with_rates(optax.partition(both, labels), learning_rate, rate_factors, weight_decay)


def partition(groups: Mapping[str, optax.GradientTransformation | None]) -> optax.GradientTransformation:
    """Gives each group of parameters an optimizer of its own.

    Args:
        groups: The optimizer for each pattern. With `None` the group is frozen and has no optimizer state, though its
            gradients are still computed; `Trainer.freeze` saves those too.

    Returns:
        The optimizer. Its `init` raises a `ConfigError` if a parameter is in no group, or a group is empty.

    Example:
        >>> optimizer = trainer.optim.partition({"head": optax.sgd(0.5), "*": None})
        >>> ones = {"body": np.ones(2), "head": np.ones(2)}
        >>> updates, _ = optimizer.update(ones, optimizer.init(ones))
        >>> updates["body"].tolist(), updates["head"].tolist()
        ([0.0, 0.0], [-0.5, -0.5])
    """

    def labels(params: optax.Params) -> optax.Params:
        chosen = _choose_patterns("groups", groups, params)
        if left_out := [path for path in trees.named_leaves(params) if path not in chosen]:
            raise ConfigError(f"optimizer: {left_out[0]} is in none of the groups. The pattern '*' takes all the rest.")
        return _map_by_path(lambda path, _: chosen[path], params)

    if all(optimizer is None for optimizer in groups.values()):
        raise ConfigError("groups has no optimizer, so there is nothing to train.")
    optimizers = {
        pattern: optax.set_to_zero() if optimizer is None else _naming_its_parameters(optimizer)
        for pattern, optimizer in groups.items()
    }
    return optax.partition(optimizers, labels)


def scale_head(factor: float) -> optax.GradientTransformation:
    """Multiplies the updates of the output layer. After an optimizer in a chain, that multiplies its learning rate.

    A new output layer has far to go, and at a rate that suits pretrained weights it takes thousands of updates. The
    output layer is any module named `head`, `lm_head`, `classifier`, `score` or `qa_outputs`. There need not be one.

    Args:
        factor: What to multiply by.

    Returns:
        The transformation, which has no state.

    Example:
        >>> updates = {"body": jnp.ones(2), "classifier": {"bias": jnp.ones(2)}}
        >>> updates, _ = trainer.optim.scale_head(20).update(updates, optax.EmptyState())
        >>> updates["body"].tolist(), updates["classifier"]["bias"].tolist()
        ([1.0, 1.0], [20.0, 20.0])
    """
    if not 0 <= factor < math.inf:
        raise ConfigError(f"factor must be a finite number of at least 0, not {factor}.")

    def scale(path: str, update: jax.Array) -> jax.Array:
        return update * factor if any(module in _HEADS for module in path.split(".")[:-1]) else update

    return optax.stateless(lambda updates, _: _map_by_path(scale, updates))


def _naming_its_parameters(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """If the state is only counts, adds a flag for each parameter, so that a step with `wrt` knows whose they are."""

    def init(params: optax.Params) -> optax.OptState:
        state = jax.tree.leaves(jax.eval_shape(optimizer.init, params))
        only_counts = state and not any(leaf.ndim for leaf in state)
        return jax.tree.map(lambda _: jnp.zeros((), bool), params) if only_counts else ()

    return optax.chain(optimizer, optax.GradientTransformation(init, lambda updates, flags, _=None: (updates, flags)))


def _with_rates(
    direction: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    rate_factors: Mapping[str, float] | None,
    weight_decay: float | Mapping[str, float],
) -> optax.GradientTransformation:
    """Makes the update `-learning_rate * factor * (direction + weight_decay * parameter)`."""
    factors = dict(rate_factors or {})
    decays = dict(weight_decay) if isinstance(weight_decay, Mapping) else {"*": weight_decay}
    for field, numbers in (("rate_factors", factors), ("weight_decay", decays)):
        for number in numbers.values():
            if not 0 <= number < math.inf:
                raise ConfigError(f"{field} takes finite numbers of at least 0, not {number}.")

    def by_path(params: optax.Params) -> tuple[dict[str, float], dict[str, float]]:
        return (
            {path: factors[pattern] for path, pattern in _choose_patterns("rate_factors", factors, params).items()},
            {path: decays[pattern] for path, pattern in _choose_patterns("weight_decay", decays, params).items()},
        )

    def init(params: optax.Params) -> optax.EmptyState:
        by_path(params)  # A wrong pattern is reported before the first step.
        return optax.EmptyState()

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        factor, decay = by_path(updates)
        if any(decay.values()):
            if params is None:
                raise ValueError("Weight decay needs the parameters: call update(grads, state, params).")
            updates = _map_by_path(lambda path, x, weight: x + decay.get(path, 0) * weight, updates, params)
        return _map_by_path(lambda path, x: x * factor.get(path, 1), updates), state

    return optax.chain(
        direction, optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )


def _is_hidden_matrix(path: str, shape: Sequence[int]) -> bool:
    """Goes by names, because a stack of norm weights `[layers, width]` has the shape of a matrix too."""
    *modules, name = path.split(".")
    if any(module in _HEADS or "norm" in module.lower() or "embed" in module.lower() for module in modules):
        return False
    is_matrix = (name in _STACKABLE_MATRICES and len(shape) >= 2) or (name == "kernel" and len(shape) == 2)
    return is_matrix and min(shape[-2:]) > 1


def _choose_patterns(field: str, patterns: Collection[str], params: optax.Params) -> dict[str, str]:
    """The longest pattern that matches each parameter, by path. So the order of a dict never changes a run."""
    paths = trees.named_leaves(params)
    _check_patterns(field, patterns, paths)
    chosen = {}
    for path in paths:
        matching = sorted((pattern for pattern in patterns if trees.matches(path, [pattern])), key=len, reverse=True)
        if len(matching) > 1 and len(matching[0]) == len(matching[1]):
            raise ConfigError(
                f"optimizer: {field}: {matching[0]!r} and {matching[1]!r} are equally long and both match {path}. "
                "Add a longer pattern for what they share."
            )
        if matching:
            chosen[path] = matching[0]
    if unused := [pattern for pattern in patterns if pattern not in chosen.values() and pattern != "*"]:
        raise ConfigError(f"optimizer: {field}: longer patterns take every parameter that {unused[0]!r} matches.")
    return chosen


def _check_patterns(field: str, patterns: Collection[str], paths: Collection[str]) -> None:
    for pattern in patterns:
        if not any(trees.matches(path, [pattern]) for path in paths):
            hint = suggest(pattern, trees.subtrees(paths))
            if any(trees.matches(path, [f"*.{pattern}"]) for path in paths):
                hint = f"Did you mean {'*.' + pattern!r}?"
            raise ConfigError(f"optimizer: {field}: {pattern!r} matches no trained parameter. {hint}")


def _map_by_path(function: Callable[..., object], tree: optax.Params, *others: optax.Params) -> optax.Params:
    return jax.tree.map_with_path(lambda path, *leaves: function(trees.path_name(path), *leaves), tree, *others)
