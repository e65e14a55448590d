"""Sampling from a decoder. The host keeps a fixed number of slots busy, and `slots.py` has what runs on the devices."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from trainer.core.trees import Tree
from trainer.errors import ConfigError, TrainingError, check_at_least_one
from trainer.sampling.prompt import TokenPrompt, image_columns
from trainer.sampling.settings import SamplingSettings, settings_of
from trainer.sampling.slots import EMPTY, NOT_FINITE, CausalModel, Program, Slots, row_axes

__all__ = ["Completion", "Sampler", "generate"]

Prompts = Sequence[Sequence[int]]
"""Each is a list of token ids, or a `TokenPrompt`."""

_SLOTS_ON_A_DEVICE = 32
_LEAST_PROMPT_WIDTH = 32
_PROMPT_TOKENS_PER_SLOT = 8  # Prompts are computed in rows of at least this many tokens for each slot of a device.
_STEPS_BETWEEN_CHECKS = 8  # The host then looks for stop strings, and can be interrupted.


class Detokenizer(Protocol):
    """What the sampler needs of a tokenizer. A text pipeline's `loaded_tokenizer` is one."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def eos_id(self) -> int | None: ...

    @property
    def turn_end_ids(self) -> Sequence[int]: ...

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str: ...


@dataclasses.dataclass(frozen=True)
class Completion:
    """What a model wrote after a prompt.

    Attributes:
        ids: The new tokens, up to and including the end token or the token that completes a stop string.
        text: Their text, up to the end token or the stop string and without special tokens. It is empty if there is no
            tokenizer.
        ended: True if an end token or a stop string came, and False if the completion was cut at `max_new_tokens`.
    """

    ids: list[int]
    text: str
    ended: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler(SamplingSettings):
    """Samples completions from a `Decoder`, for any number of prompts.

    A prompt is computed once, and its completions share its cache. A finished completion makes room for the next.
    The compiled programs are reused for other weights, seeds and prompts, as long as the number of prompts and the
    longest one's length stay within the same powers of two. `Decoder.sampler` makes a sampler that knows the model's
    end tokens.

    Attributes:
        model: The decoder.
        tokenizer: Gives each completion its text. Stop strings need it.
        end_ids: The tokens that end a completion.
        batch_size: The most completions in progress at once, over all devices. It changes only speed and memory.
            By default it is 32 for each device, or for each group of devices along `tp`.
        precision: The floating-point type to compute in. By default it is the widest among the weights.

    Example:
        >>> model = trainer.models.Decoder(vocab_size=16, width=8, depth=1, heads=2)
        >>> sampler = trainer.models.Sampler(model=model, temperature=0.8, top_k=5, max_new_tokens=20, end_ids=[2])
        >>> sampler.check([[1, 5, 7], [3, 99]])
        Traceback (most recent call last):
        trainer.errors.DataError: Prompt 2 must have at least one token, and ids from 0 to 15.
    """

    model: CausalModel
    tokenizer: Detokenizer | None = None
    end_ids: Sequence[int] = ()
    max_new_tokens: int = 64
    batch_size: int | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least_one(self, "batch_size")
        if self._stop_strings and self.tokenizer is None:
            raise ConfigError("stop strings need a tokenizer.")

    def __call__(
        self,
        params: Tree,
        prompts: Prompts,
        *,
        n: int = 1,
        seed: int = 0,
        numbers: Sequence[int] | None = None,
        on_progress: Callable[[int], object] = lambda done: None,
    ) -> list[Completion]:
        """Samples `n` completions for each prompt. With several hosts, all make the same call and get the same result.

        A completion depends on `seed`, its prompt's number and its index in the group. Up to rounding, it does not
        depend on the other prompts, on `batch_size` or on the mesh.

        Args:
            params: All weights, the frozen ones too. They are used where they lie, on one device or on a mesh.
            prompts: The token ids of each prompt.
            n: The size of each prompt's group of completions.
            seed: The seed of the random draws.
            numbers: A number for each prompt, of which 32 bits count. By default it is the prompt's index in the list.
            on_progress: Called every few tokens with the number of finished completions.

        Returns:
            `n` completions for the first prompt, then `n` for the second, and so on.
        """
        if len(prompts) == 0:
            return []
        if n < 1:
            raise ConfigError(f"n must be at least 1, not {n}.")
        numbers = range(len(prompts)) if numbers is None else numbers
        if len(numbers) != len(prompts):
            raise ConfigError(f"numbers must hold a number for each of the {len(prompts)} prompts.")
        self.check(prompts)
        params = jax.tree.map(jnp.asarray, params)
        scheduler = _Scheduler(self._program(params, prompts, n), params, prompts, n, seed, numbers)
        finished: dict[int, Completion] = {}
        while len(finished) < n * len(prompts):
            scheduler.refill()
            scheduler.advance()
            for slot, job in list(scheduler.jobs.items()):
                if completion := self._completion(scheduler.new_tokens(slot)):
                    finished[n * job.prompt + job.index] = completion
                    scheduler.release(slot)
            on_progress(len(finished))
        return [finished[index] for index in sorted(finished)]

    def check(self, prompts: Prompts) -> None:
        """Raises if a prompt is empty, holds an unknown token, or leaves the model too few positions.

        Args:
            prompts: The token ids of each prompt.
        """
        self.model.check_prompts(list(map(TokenPrompt.of, prompts)), self.max_new_tokens)

    def text(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of token ids. Ids that the tokenizer lacks, as in the spare rows of an embedding, are left out.

        Args:
            ids: The tokens.
            skip_special_tokens: Whether to leave out special tokens too.
        """
        if self.tokenizer is None:
            return ""
        known = range(self.tokenizer.vocab_size)
        return self.tokenizer.decode([i for i in map(int, ids) if i in known], skip_special_tokens=skip_special_tokens)

    def answer_text(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """The text of a completion, without the end token or the stop string that ended it.

        Args:
            ids: The completion's tokens.
            skip_special_tokens: Whether to leave out special tokens too.
        """
        if ids and ids[-1] in self.end_ids:
            ids = ids[:-1]
        text = self.text(ids, skip_special_tokens=skip_special_tokens)
        return min((text.partition(string)[0] for string in self._stop_strings), key=len, default=text)

    def _completion(self, ids: list[int]) -> Completion | None:
        """The completion, if these tokens finish it."""

        def has_stopped(count: int) -> bool:
            text = self.text(ids[:count], skip_special_tokens=False)
            return any(string in text for string in self._stop_strings)

        if self._stop_strings and has_stopped(len(ids)):
            ids = ids[: bisect.bisect_left(range(len(ids)), True, key=has_stopped)]
            return Completion(ids, self.answer_text(ids), True)
        if ids[-1] == NOT_FINITE:
            raise TrainingError("Can't sample: the model's logits are not finite. If it is in float16, try bfloat16.")
        ended = ids[-1] in self.end_ids
        return Completion(ids, self.answer_text(ids), ended) if ended or len(ids) == self.max_new_tokens else None

    def _program(self, params: Tree, prompts: Prompts, n: int) -> Program:
        """Chooses the shapes. They are powers of two where they follow the prompts, so few are ever compiled."""
        mesh = _mesh_of(params)
        shards, prompt_count = _shards(mesh), _power_of_two(len(prompts))
        slots = min(self.batch_size or _SLOTS_ON_A_DEVICE * shards, n * prompt_count)
        # The slowest completions of a group keep their prompt's row while the next groups start, so rows are doubled.
        prompt_rows = min(slots, prompt_count, 2 * math.ceil(slots / n))
        slots, prompt_rows = _round_up(slots, shards), _round_up(prompt_rows, shards)
        return Program(
            model=self.model,
            settings=dataclasses.replace(SamplingSettings(**settings_of(self)), stop=()),  # The host looks for those.
            end_ids=tuple(map(int, self.end_ids)),
            dtype=self.precision or _widest_float(params),
            mesh=mesh,
            slots=slots,
            group_size=min(n, slots),
            prompt_rows=prompt_rows,
            prompt_width=_power_of_two(max(_LEAST_PROMPT_WIDTH, *map(len, prompts))),
        )


def generate(
    model: CausalModel,
    params: Tree,
    prompts: Prompts,
    max_new_tokens: int = 64,
    eos_ids: Iterable[int] = (),
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> list[list[int]]:
    """Continues each prompt. This is a short form of `Sampler`, which has more options.

    Args:
        model: A `Decoder`.
        params: All its weights, the frozen ones too. The widest dtype among them is the one computed in.
        prompts: The token ids of each prompt.
        max_new_tokens: An answer is cut after so many tokens.
        eos_ids: The tokens that end an answer.
        temperature: Divides the logits. At 0 the most likely token is taken.
        top_p: Draws only from the fewest most likely tokens whose probabilities add up to this.
        seed: The seed of the random draws.

    Returns:
        The tokens that follow each prompt, up to and including the first of `eos_ids`.
    """
    sampler = Sampler(
        model=model, end_ids=tuple(eos_ids), max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p
    )
    return [completion.ids for completion in sampler(params, prompts, seed=seed)]


@dataclasses.dataclass(frozen=True)
class _Job:
    """One completion to write: its prompt's index, its index in the group, and the prompt's row in the cache."""

    prompt: int
    index: int
    row: int


class _Scheduler:
    """The state of one call. It follows from the arguments and the tokens alone, so all hosts make the same choices."""

    def __init__(
        self, program: Program, params: Tree, prompts: Prompts, n: int, seed: int, numbers: Sequence[int]
    ) -> None:
        self._program, self._params = program, params
        self._prompts = list(map(TokenPrompt.of, prompts))
        self._n, self._numbers = n, numbers
        self._key = jax.random.key(seed)
        self._prompt_cache, self._cache = program.empty_caches()
        self._unread = collections.deque(range(len(prompts)))
        self._waiting: collections.deque[_Job] = collections.deque()
        self.jobs: dict[int, _Job] = {}
        size = program.slots
        self._slots = Slots(
            tokens=np.full((size, 1 + program.settings.max_new_tokens), EMPTY, np.int32),
            count=np.zeros(size, np.int32),
            running=np.zeros(size, bool),
            prompt_row=np.zeros(size, np.int32),
            prompt_length=np.zeros(size, np.int32),
            identity=np.zeros((size, 2), np.uint32),
        )
        # Computing prompts holds up every slot, so it waits until it can fill this many.
        self._least_refill = math.ceil(size / 4)

    def refill(self) -> None:
        """Starts a completion in each free slot, and first computes more prompts if that is worth it."""
        free = [slot for slot in range(self._program.slots) if slot not in self.jobs]
        if len(free) >= self._least_refill:
            while self._unread and len(self._waiting) < len(free) and (rows := self._free_rows()):
                self._prefill(rows)
        for slot in free[: len(self._waiting)]:
            self._start(slot, self._waiting.popleft())

    def advance(self) -> None:
        """Adds at least one token to every job, and comes back as soon as a slot can be given to another."""
        if self._waiting:
            to_finish = 1
        elif self._unread:
            to_finish = self._least_refill
        else:
            to_finish = len(self.jobs)
        until = max(0, len(self.jobs) - to_finish)
        self._cache, slots = self._program.decode(
            self._params, self._prompt_cache, self._cache, self._slots, self._key, _STEPS_BETWEEN_CHECKS, until
        )
        self._slots = jax.tree.map(np.array, jax.device_get(slots))

    def new_tokens(self, slot: int) -> list[int]:
        return self._slots.tokens[slot, 1 : 1 + self._slots.count[slot]].tolist()

    def release(self, slot: int) -> None:
        del self.jobs[slot]
        self._slots.running[slot] = False

    def _start(self, slot: int, job: _Job) -> None:
        prompt, slots = self._prompts[job.prompt], self._slots
        self.jobs[slot] = job
        slots.tokens[slot, 0] = prompt[-1]
        slots.count[slot] = 0
        slots.running[slot] = True
        slots.prompt_row[slot] = job.row
        slots.prompt_length[slot] = len(prompt) - 1
        slots.identity[slot] = int(self._numbers[job.prompt]) % 2**32, job.index

    def _free_rows(self) -> list[int]:
        in_use = {job.row for job in (*self._waiting, *self.jobs.values())}
        return [row for row in range(self._program.prompt_rows) if row not in in_use]

    def _prefill(self, free_rows: list[int]) -> None:
        """Packs the next prompts into one batch and computes them. Their last tokens are left to `decode`."""
        program, shards = self._program, _shards(self._program.mesh)
        width = max(program.prompt_width, _PROMPT_TOKENS_PER_SLOT * program.slots // shards)
        names = ("input_ids", "positions", "segment_ids", "branch_ids")
        batch = {name: np.zeros((shards, width), np.int32) for name in names}
        used, placed = np.zeros(shards, int), []
        for cache_row in free_rows[: len(self._unread)]:
            number, row = self._unread[0], int(used.argmin())
            prompt, start = self._prompts[number], int(used[row])
            end = start + len(prompt) - 1
            if end > width:
                break
            batch["input_ids"][row, start:end] = prompt[:-1]
            batch["positions"][row, start:end] = range(end - start)
            batch["segment_ids"][row, start:end] = cache_row + 1
            used[row] = end
            placed.append((prompt, row, start))
            self._unread.popleft()
            self._waiting.extend(_Job(number, index, cache_row) for index in range(self._n))
        batch |= image_columns(placed, shards, width)
        self._prompt_cache = program.prefill(self._params, self._prompt_cache, batch)


def _mesh_of(params: Tree) -> Mesh | None:
    """The mesh that the weights lie on, if any."""
    for array in jax.tree.leaves(params):
        if isinstance(array.sharding, NamedSharding) and isinstance(array.sharding.mesh, Mesh):
            return array.sharding.mesh
    return None


def _widest_float(params: Tree) -> str:
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(params)}
    return jnp.result_type(*(dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))).name


def _shards(mesh: Mesh | None) -> int:
    return math.prod(mesh.shape[axis] for axis in row_axes(mesh)) if mesh else 1


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
