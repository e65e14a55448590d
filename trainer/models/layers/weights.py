"""The kinds of weight that a layer can have, and which layers LoRA and quantization give them to.

Each kind knows how to compute with itself, and how to merge itself. In the parameter tree, a weight is an array named
`weight` or `embedding`, and the leaves that lie beside it in the same module decide its kind. To add a kind, subclass
`Weight` and recognize its leaves in `weight_of`. The array itself may be quantized, under any kind.

Experts have three matrices in one module, so their adapters lie in modules beside those. As in peft, the gate's
projection and the one that goes up share an adapter, of whose outputs each has half.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from trainer.core import trees
from trainer.core.quantized import LazyArray, Quantized, is_lazy, values_of
from trainer.core.trees import Tree
from trainer.errors import ConfigError, suggest
from trainer.hf.weight_names import DOWN, DOWN_PROJ, GATE_UP_PROJ, ROW_IDS, ROWS, SCALE, UP, WeightNames, is_adapter
from trainer.models.kernels.arithmetic import times_transposed

Held = jax.Array | LazyArray
Params = dict[str, "Params | Held"]

_DROPOUT = "lora_dropout"
_EXPERT_ADAPTERS = {GATE_UP_PROJ: ("w1", "w3"), DOWN_PROJ: ("w2",)}


class Weight(struct.PyTreeNode):
    """An array with no adapter. As a matrix it is `[out, in]`, and as a table `[tokens, features]`."""

    base: Held

    def product(self, x: jax.Array, head_size: int | None = None) -> jax.Array:
        """Returns `x @ weight.T` in the dtype of `x`."""

        def multiply(x: jax.Array, base: Held) -> jax.Array:
            return _product(x, values_of(base), head_size)

        # The backward pass dequantizes or widens again, so it doesn't keep the values of every layer.
        if is_lazy(self.base) or self.base.dtype.itemsize < x.dtype.itemsize:
            return jax.checkpoint(multiply, prevent_cse=False)(x, self.base)
        return multiply(x, self.base)

    def table(self) -> jax.Array:
        """Returns the array whose rows are looked up and scored."""
        return values_of(self.base)

    def merged(self) -> np.ndarray:
        """Returns one layer's weight as a plain array. This runs on the host, with NumPy arrays as leaves."""
        return np.asarray(self.base)


class Dropout(struct.PyTreeNode):
    """The dropout on an adapter's input. It lies among the adapter's leaves, but only during a training pass.

    So its key reaches the layer through every loop that the weights go through, and a recomputed layer has it too.
    """

    key_data: jax.Array
    """One key for each layer of a stack, as integers, which can be gathered and stacked like any weight."""
    rate: float = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        is_kept = jax.random.bernoulli(jax.random.wrap_key_data(self.key_data), 1 - self.rate, x.shape)
        return jnp.where(is_kept, x / (1 - self.rate), 0)

    def folded(self, number: jax.Array | int) -> Self:
        """Returns a dropout with other masks for each `number`."""
        keys = jax.random.wrap_key_data(self.key_data)
        folded = jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), number).reshape(keys.shape)
        return self.replace(key_data=jax.random.key_data(folded))


def with_dropout(params: Tree, rate: float, key: jax.Array) -> Tree:
    """Gives each adapter a `Dropout` with keys of its own."""
    flat = trees.flatten(params)
    for number, path in enumerate(sorted(path for path in flat if path.endswith(f".{SCALE}"))):
        keys = jax.random.split(jax.random.fold_in(key, number), flat[path].shape)
        flat[path.removesuffix(SCALE) + _DROPOUT] = Dropout(jax.random.key_data(keys), rate)
    return trees.unflatten(flat)


def with_other_masks(params: Tree, number: jax.Array | int) -> Tree:
    """For code that runs the same weights on several shares of a microbatch: each `number` gets other masks."""
    return jax.tree.map(lambda leaf: leaf.folded(number) if is_dropout(leaf) else leaf, params, is_leaf=is_dropout)


def with_masks_of_device(params: Tree, axes: Sequence[str]) -> Tree:
    """Inside `per_device`, gives the devices along `axes` different masks."""
    if not axes or not any(map(is_dropout, jax.tree.leaves(params, is_leaf=is_dropout))):
        return params
    return with_other_masks(params, jax.lax.axis_index(tuple(axes)))


def is_dropout(leaf: object) -> bool:
    return isinstance(leaf, Dropout)


class LoraWeight(Weight):
    """A frozen matrix plus the low-rank update `scale * up @ down`."""

    down: jax.Array
    up: jax.Array
    scale: jax.Array
    dropout: Dropout | None = None

    @staticmethod
    def new_leaves(shape: Sequence[int], rank: int, scale: float, key: jax.Array) -> dict[str, jax.Array]:
        """Makes the leaves of an update that starts at zero."""
        *layers, outputs, inputs = shape
        bound = inputs**-0.5
        return {
            DOWN: jax.random.uniform(key, (*layers, rank, inputs), None, -bound, bound),
            UP: jnp.zeros((*layers, outputs, rank)),
            SCALE: jnp.full(layers, scale, jnp.float32),
        }

    def product(self, x: jax.Array, head_size: int | None = None) -> jax.Array:
        y = super().product(x, head_size)
        if self.dropout is not None:
            x = self.dropout(x)
        return y + _product(_product(x, self.down) * self.scale.astype(x.dtype), self.up, head_size)

    def merged(self) -> np.ndarray:
        # In float64, the order of the sums doesn't affect the float32 result.
        merged = (float(self.scale) * np.asarray(self.up, np.float64)) @ np.asarray(self.down, np.float64)
        merged += super().merged()
        return merged.astype(np.float32)


class ExpertLora(Weight):
    """One frozen matrix of each expert, `[experts, out, in]`, and its adapter. `Experts` computes with the factors."""

    down: jax.Array
    shared_up: jax.Array
    """The rows of all the matrices that share `down`."""
    scale: jax.Array
    place: int = struct.field(pytree_node=False)
    """Which of those matrices this is."""

    @property
    def up(self) -> jax.Array:
        outputs = self.base.shape[-2]
        return self.shared_up[..., self.place * outputs : (self.place + 1) * outputs, :]

    def merged(self) -> np.ndarray:
        return LoraWeight(self.base, self.down, self.up, self.scale).merged()


class TableWithNewRows(Weight):
    """A frozen table in which trained `rows` replace the rows at `ids`."""

    rows: jax.Array
    ids: jax.Array

    @staticmethod
    def new_leaves(base: jax.Array, ids: tuple[int, ...]) -> dict[str, jax.Array]:
        """Makes the leaves of rows that start as copies of the table's own."""
        return {ROWS: base[np.array(ids)].astype(jnp.float32), ROW_IDS: jnp.array(ids, jnp.int32)}

    def table(self) -> jax.Array:
        dtype = jnp.result_type(self.base.dtype, self.rows)
        return jnp.asarray(super().table(), dtype).at[self.ids].set(self.rows.astype(dtype), unique_indices=True)

    def merged(self) -> np.ndarray:
        merged = super().merged().astype(np.float32)
        merged[self.ids] = self.rows
        return merged


def weight_of(base: Held, leaves: Mapping[str, Tree]) -> Weight:
    """Combines a module's `weight` or `embedding` with the module's other leaves."""
    if DOWN in leaves:
        return LoraWeight(base, leaves[DOWN], leaves[UP], leaves[SCALE], leaves.get(_DROPOUT))
    if ROWS in leaves:
        return TableWithNewRows(base, leaves[ROWS], leaves[ROW_IDS])
    return Weight(base)


def adapted_experts(leaves: Mapping[str, Tree]) -> dict[str, ExpertLora]:
    """Returns those matrices of a module of experts that have an adapter."""
    return {
        name: ExpertLora(leaves[name], leaves[module][DOWN], leaves[module][UP], leaves[module][SCALE], place)
        for module, matrices in _EXPERT_ADAPTERS.items()
        if module in leaves
        for place, name in enumerate(matrices)
    }


def weights_in(params: Mapping[str, jax.Array]) -> dict[str, Weight]:
    """Groups flat parameters into weights, by the path of each weight's base array."""
    modules: dict[str, dict[str, jax.Array]] = {}
    for path, leaf in params.items():
        module, _, name = path.rpartition(".")
        modules.setdefault(module, {})[name] = leaf
    weights = {
        path: weight_of(leaf, modules[path.rpartition(".")[0]] if path.endswith((".weight", ".embedding")) else {})
        for path, leaf in params.items()
        if not is_adapter(path)
    }
    for module, leaves in modules.items():
        if module.endswith(".experts"):
            adapters = {name: modules[f"{module}.{name}"] for name in _EXPERT_ADAPTERS if f"{module}.{name}" in modules}
            weights |= {f"{module}.{name}": weight for name, weight in adapted_experts(leaves | adapters).items()}
    return weights


def _product(x: jax.Array, weight: jax.Array, head_size: int | None = None) -> jax.Array:
    # This is one matrix product, because the CPU compiler has faster kernels for that and for its gradients.
    weight = weight if head_size is None else weight.reshape(-1, head_size, weight.shape[-1])
    return times_transposed(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lora:
    """What LoRA trains in a model.

    Attributes:
        rank: The rank of each linear layer's update.
        scale: The factor of that update.
        targets: The ends of the layers' names, or shell-style patterns. None means every linear layer but the heads.
            Only a target with the word `experts` applies to experts.
        whole_names: Whether the `targets` are patterns for the layers' whole canonical names, and not for their ends.
        token_ids: The tokens whose vectors are trained.
        tables: The paths of the tables in which those vectors are trained.
    """

    rank: int
    scale: float
    targets: Sequence[str] | None
    token_ids: tuple[int, ...]
    tables: Sequence[str]
    whole_names: bool = False

    def add_to(self, params: Mapping[str, jax.Array], names: WeightNames, key: jax.Array) -> dict[str, jax.Array]:
        """Returns the flat parameters with new adapters, which change nothing until they are trained."""
        shapes = _adaptable(params, names)
        added = {
            layer: LoraWeight.new_leaves(shapes[layer], self.rank, self.scale, jax.random.fold_in(key, n))
            for n, layer in enumerate(self._chosen(shapes, names))
        }
        if self.token_ids:
            for path in self.tables:
                added[path.removesuffix(".embedding")] = TableWithNewRows.new_leaves(params[path], self.token_ids)
        return {**params, **trees.flatten(added)}

    def _chosen(self, layers: Iterable[str], names: WeightNames) -> list[str]:
        named = {layer: names.first_name(f"{layer}.weight").removesuffix(".weight") for layer in layers}
        if self.targets is None:
            return [layer for layer in named if not (trees.matches(layer, names.no_lora) or is_of_experts(layer))]
        chosen: set[str] = set()
        for target in self.targets:
            found = {layer for layer, name in named.items() if self._is_named(target, layer, name, names)}
            if not found:
                ends = {"experts" if is_of_experts(name) else name.rpartition(".")[2] for name in named.values()}
                choices = sorted(ends)
                raise ConfigError(
                    f"model.lora_targets: no linear layer is named {target!r}. {suggest(target, choices)}"
                )
            chosen |= found
        return sorted(chosen)

    def _is_named(self, target: str, path: str, name: str, names: WeightNames) -> bool:
        if is_of_experts(path) and "experts" not in target:  # Their adapters are large, so none comes unasked.
            return False
        if self.whole_names:  # An image encoder's layers end as the decoder's do.
            return trees.matches(names.canonical(name), [target])
        return any(trees.matches(each, [target, f"*.{target}"]) for each in (path, name, names.canonical(name)))


def is_of_experts(path: str) -> bool:
    return ".experts." in path


def _adaptable(params: Mapping[str, jax.Array], names: WeightNames) -> dict[str, tuple[int, ...]]:
    """Returns the modules that can have an adapter, with the shape of what it would adapt."""
    shapes = {}
    for path, leaf in sorted(params.items()):
        module, _, name = path.rpartition(".")
        if name == "weight" and leaf.ndim == names.stacked_axes(path) + 2 and not names.is_head(path):
            shapes[module] = leaf.shape
        for adapter, matrices in _EXPERT_ADAPTERS.items():
            if name == matrices[0] and is_of_experts(path):
                *leading, outputs, inputs = leaf.shape
                shapes[f"{module}.{adapter}"] = (*leading, len(matrices) * outputs, inputs)
    return shapes


_COLUMN_MULTIPLE = 8  # With other widths, the scales would take as much memory as NF4 saves.


def quantize(
    params: Mapping[str, jax.Array], format: str, names: WeightNames, is_trained: Callable[[str], bool]
) -> dict[str, Held]:
    """Returns the flat parameters with the matrices of linear layers and of experts quantized.

    As in bitsandbytes, token tables, routers, convolutions, norms and biases stay as they are.
    """

    def is_chosen(path: str, leaf: jax.Array) -> bool:
        *modules, name = path.split(".")
        is_matrix = leaf.ndim - names.stacked_axes(path) == 2 and (name == "weight" or "experts" in modules)
        return is_matrix and leaf.shape[-1] % _COLUMN_MULTIPLE == 0 and not (is_adapter(path) or is_trained(path))

    chosen = {path: Quantized.of(leaf, format) for path, leaf in params.items() if is_chosen(path, leaf)}
    if not chosen:
        raise ConfigError(
            "model.quantize finds nothing to quantize. It applies to experts and to trainer.models.layers.Linear "
            f"layers that are no head, and whose number of inputs is a multiple of {_COLUMN_MULTIPLE}."
        )
    return {**params, **chosen}
