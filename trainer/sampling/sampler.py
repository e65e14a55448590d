"""Sampling from a model. `scheduler.py` keeps a fixed number of slots busy, and `slots.py` runs on the devices."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from trainer.core.trees import Tree
from trainer.errors import ConfigError, TrainingError, check_at_least_one
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.scheduler import Job, Scheduler
from trainer.sampling.settings import SamplingSettings, settings_of
from trainer.sampling.slots import NOT_FINITE, CausalModel, Program, power_of_two, row_shards
from trainer.system import devices

__all__ = ["Completion", "Sampler", "generate"]

Prompts = Sequence[Sequence[int]]
"""Each is a list of token ids, or a `TokenPrompt`."""

_MOST_MEMORY_FOR_CACHES = 0.25  # The train state takes up to 0.6, and the weights' narrow copy the most of the rest.
_LEAST_PROMPT_WIDTH = 32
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
        log_probs: Each token's log-probability at the sampler's temperature, or at 1 if that is 0, before any filter.
    """

    ids: list[int]
    text: str
    ended: bool
    log_probs: list[float] = dataclasses.field(default_factory=list, compare=False)


class Partner(Protocol):
    """The other side of conversations with the model. Each is known by the index of its job."""

    max_turn_tokens: int | None

    def hear(self, job: int, turn: Completion) -> bool:
        """Takes a turn of the model's, and returns whether a reply may follow. It must not wait for that reply."""

    def replies(self, jobs: Sequence[int]) -> Sequence[Sequence[int]]:
        """Waits for the tokens that follow these jobs' latest turns. They must leave room; with none, a job is over."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler(SamplingSettings):
    """Samples completions from a `Decoder` or a `T5`, for any number of prompts.

    A prompt is computed once, and its completions share its cache. A decoder's prompts that start together compute
    what they have in common once. A finished completion makes room for the next. The shapes follow the number of
    prompts and their lengths in coarse steps, so the compiled programs are mostly reused. The model's method `sampler`
    makes a sampler that knows its end tokens.

    Attributes:
        model: The model that writes.
        tokenizer: Gives each completion its text. Stop strings need it.
        end_ids: The tokens that end a completion.
        batch_size: The most completions in progress at once, over all devices. It changes only speed and memory.
            By default it is 32 on a CPU and 256 for each accelerator, or as many as fit in a quarter of the memory.
        precision: The floating-point type to compute in. By default it is the widest among the weights.
        compiler_options: XLA's options for the sampler's programs.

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
    compiler_options: Mapping[str, object] = dataclasses.field(default_factory=dict, hash=False)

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
        return self.run_jobs(params, prompts, Job.groups(numbers, n), seed=seed, on_progress=on_progress)

    def run_jobs(
        self,
        params: Tree,
        prompts: Prompts,
        jobs: Sequence[Job],
        *,
        seed: int,
        partner: Partner | None = None,
        encodings: dict[str, np.ndarray] | None = None,
        on_progress: Callable[[int], object] = lambda done: None,
    ) -> list[Completion]:
        """Samples each job's turns, and returns its last. This is the general form of a call, which `Rollouts` uses.

        A job keeps its slot and its cache while it waits for a reply. Replies are collected when no slot can go on
        without one, so the schedule doesn't depend on how long they take.

        Args:
            params: As in a call.
            prompts: As in a call.
            jobs: What to sample, in the order of the prompts.
            seed: As in a call.
            partner: Answers the turns. Without one, each job has one turn.
            encodings: If given, it gets what the model's encoder gave for each image, by the image's digest.
            on_progress: As in a call.
        """
        self.check(prompts)
        params = jax.tree.map(jnp.asarray, params)
        program, turn_tokens = self.program(params, prompts, jobs), partner.max_turn_tokens if partner else None
        scheduler = Scheduler(program, params, prompts, jobs, seed, turn_tokens, encodings)
        # A recurrent layer can't take back the tokens after a stop string, so a turn with a sequel must have none.
        steps = 1 if partner and self._stop_strings else _STEPS_BETWEEN_CHECKS
        turns: dict[int, Completion] = {}
        while scheduler.finished < len(jobs):
            scheduler.refill()
            if not scheduler.speaking:
                assert partner is not None
                scheduler.resume(partner.replies(list(scheduler.listening.values())))
                continue
            scheduler.advance(steps)
            for slot, job in list(scheduler.speaking.items()):
                if turn := self._completion(*scheduler.turn(slot)):
                    turns[job] = turn
                    scheduler.end_turn(slot, awaits_reply=partner is not None and partner.hear(job, turn))
            on_progress(scheduler.finished)
        return [turns[job] for job in range(len(jobs))]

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

    def program(self, params: Tree, prompts: Prompts, jobs: Sequence[Job]) -> Program:
        """Chooses the shapes. They are powers of two where they follow the prompts, so few are ever compiled.

        Args:
            params: The weights, or their shapes and shardings.
            prompts: The token ids of each prompt.
            jobs: What is to be sampled from them.
        """
        mesh, dtype = _mesh_of(params), self.precision or _widest_float(params)
        shards, prompt_count = row_shards(mesh), power_of_two(len(prompts))
        width = power_of_two(max(_LEAST_PROMPT_WIDTH, *map(len, prompts)))
        tp = mesh.size // shards if mesh else 1
        largest_group = 1 + max(job.index_in_group for job in jobs)
        # Groups are split if an environment starts their episodes differently.
        group = largest_group if len(jobs) == largest_group * len(prompts) else 1

        def prompt_rows(slots: int) -> int:
            # A group's slowest completions keep their prompt's row while the next groups start, so rows are doubled.
            return min(slots, prompt_count, 2 * math.ceil(slots / group))

        def fits(slots: int) -> bool:
            needed = slots * _row_bytes(self.model, self.max_new_tokens, dtype, tp)
            needed += prompt_rows(slots) * _row_bytes(self.model, width, dtype, tp)
            return needed <= _MOST_MEMORY_FOR_CACHES * devices.current().memory_bytes * shards

        enough = largest_group * power_of_two(math.ceil(len(jobs) / largest_group))
        slots = min(self.batch_size or devices.current().most_slots * shards, enough)
        while self.batch_size is None and slots > shards and not fits(slots):
            slots = power_of_two(slots) // 2
        return Program(
            model=self.model,
            settings=dataclasses.replace(SamplingSettings(**settings_of(self)), stop=()),  # The host looks for those.
            end_ids=tuple(map(int, self.end_ids)),
            dtype=dtype,
            mesh=mesh,
            slots=_round_up(slots, shards),
            group_size=min(largest_group, _round_up(slots, shards)),
            prompt_rows=_round_up(prompt_rows(slots), shards),
            prompt_width=width,
            compiler_options=tuple(self.compiler_options.items()),
        )

    def _completion(self, ids: list[int], log_probs: list[float], is_full: bool) -> Completion | None:
        """The completion, if these tokens finish it."""

        def has_stopped(count: int) -> bool:
            text = self.text(ids[:count], skip_special_tokens=False)
            return any(string in text for string in self._stop_strings)

        if self._stop_strings and has_stopped(len(ids)):
            count = bisect.bisect_left(range(len(ids)), True, key=has_stopped)
            return Completion(ids[:count], self.answer_text(ids[:count]), True, log_probs[:count])
        if ids[-1] == NOT_FINITE:
            raise TrainingError("Can't sample: the model's logits are not finite. If it is in float16, try bfloat16.")
        ended = ids[-1] in self.end_ids
        return Completion(ids, self.answer_text(ids), ended, log_probs) if ended or is_full else None


@dataclasses.dataclass(frozen=True)
class Workload:
    """The largest call that a feed makes of its sampler, for planning."""

    sampler: Sampler
    prompt_tokens: int
    jobs: Sequence[Job]
    has_replies: bool = False
    largest_image_part: int = 0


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
        model: A `Decoder` or a `T5`.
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


@functools.cache
def _row_bytes(model: CausalModel, places: int, dtype: str, tp: int) -> int:
    """What one device holds of a row of the cache."""
    cache = jax.eval_shape(lambda: model.empty_cache(1, places, dtype))
    return sum(leaf.size * leaf.dtype.itemsize // (1 if leaf.shape[2] % tp else tp) for leaf in jax.tree.leaves(cache))


def _mesh_of(params: Tree) -> Mesh | None:
    """The mesh that the weights lie on, if any."""
    for array in jax.tree.leaves(params):
        if isinstance(array.sharding, NamedSharding) and isinstance(array.sharding.mesh, Mesh):
            return array.sharding.mesh
    return None


def _widest_float(params: Tree) -> str:
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(params)}
    return jnp.result_type(*(dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))).name


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
