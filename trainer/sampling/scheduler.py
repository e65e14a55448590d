"""Keeps the sampler's slots busy. Its choices follow from the arguments and the tokens alone, so all hosts agree."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from trainer.core.trees import Tree
from trainer.sampling.images import ImageEncoder, Stretch
from trainer.sampling.prefill import PromptBatch
from trainer.sampling.prompt import TokenPrompt
from trainer.sampling.slots import Program, Slots, power_of_two


class Job(NamedTuple):
    """One completion to write, or one conversation to have.

    Attributes:
        prompt: The index of its prompt.
        number: The number of its group, of which 32 bits count. With the index, it decides the random draws.
        index_in_group: Its place among the group's jobs.
    """

    prompt: int
    number: int
    index_in_group: int

    @classmethod
    def groups(cls, numbers: Iterable[int], n: int) -> list[Self]:
        """`n` jobs for each of the prompts that have these numbers."""
        return [cls(prompt, number, index) for prompt, number in enumerate(numbers) for index in range(n)]


class Scheduler:
    """The state of one call of the sampler.

    Attributes:
        speaking: The job in each slot that is in the middle of a turn.
        listening: The job in each slot that waits for a reply.
        finished: The number of jobs that are over.
    """

    def __init__(
        self,
        program: Program,
        params: Tree,
        prompts: Sequence[Sequence[int]],
        jobs: Sequence[Job],
        seed: int,
        max_turn_tokens: int | None,
        encodings: dict[str, np.ndarray] | None,
    ) -> None:
        self._program, self._params, self._jobs = program, program.narrowed(params), jobs
        self._prompts = [program.model.with_answer_start(TokenPrompt.of(prompt)) for prompt in prompts]
        self._images = ImageEncoder(program, self._params, encodings)
        self._key = jax.random.key(seed)
        self._max_new_tokens = program.settings.max_new_tokens
        self._max_turn_tokens = max_turn_tokens or self._max_new_tokens
        self._prompt_cache, self._cache = program.run(Program.empty_caches)
        self._slots = Slots.empty(program.slots, self._max_new_tokens)
        self._turn_starts = np.zeros(program.slots, np.int32)
        self._jobs_of: dict[int, list[int]] = collections.defaultdict(list)
        for index, job in enumerate(jobs):
            self._jobs_of[job.prompt].append(index)
        self._unread = collections.deque(self._jobs_of)
        self._rows: dict[int, int] = {}  # Of each prompt that was read, in the cache of prompts.
        self._waiting: collections.deque[int] = collections.deque()
        self.speaking: dict[int, int] = {}
        self.listening: dict[int, int] = {}
        self.finished = 0
        # Computing prompts holds up every slot, so it waits until it can fill this many.
        self._least_refill = math.ceil(program.slots / 4)

    def refill(self) -> None:
        """Starts a job in each free slot, and first computes more prompts if that is worth it."""
        taken = self.speaking.keys() | self.listening.keys()
        free = [slot for slot in range(self._program.slots) if slot not in taken]
        if len(free) >= self._least_refill:
            while self._unread and len(self._waiting) < len(free) and (rows := self._free_rows()):
                self._prefill(rows)
        for slot in free[: len(self._waiting)]:
            self._start(slot, self._waiting.popleft())

    def advance(self, steps: int) -> None:
        """Adds up to `steps` tokens to every turn, and comes back as soon as a slot might be given to another job."""
        if self._waiting:
            to_finish = 1
        elif self._unread:
            to_finish = self._least_refill
        else:
            to_finish = len(self.speaking)
        until = max(0, len(self.speaking) - to_finish)
        extent = self._program.extent(int(self._slots.count[list(self.speaking)].max()) + steps)
        self._cache, slots = self._program.run(
            Program.decode, self._params, self._prompt_cache, self._cache, self._slots, self._key, steps, until, extent
        )
        self._slots = jax.tree.map(np.array, jax.device_get(slots))

    def turn(self, slot: int) -> tuple[list[int], list[float], bool]:
        """The tokens of the slot's turn so far, their log-probabilities, and whether there is room for no more."""
        slots = self._slots
        sampled = slice(1 + self._turn_starts[slot], 1 + slots.count[slot])
        is_full = slots.count[slot] == slots.limit[slot]
        return slots.tokens[slot, sampled].tolist(), slots.log_probs[slot, sampled].tolist(), is_full

    def end_turn(self, slot: int, *, awaits_reply: bool) -> None:
        job, self._slots.running[slot] = self.speaking.pop(slot), False
        if awaits_reply:
            self.listening[slot] = job
        else:
            self.finished += 1

    def resume(self, replies: Sequence[Sequence[int]]) -> None:
        """Adds a reply to each listening slot and to its cache, and starts its next turn. An empty one ends the job."""
        slots, known = self._slots, self._slots.count.copy()
        unread: dict[int, TokenPrompt] = {}
        for (slot, job), reply in zip(self.listening.items(), map(TokenPrompt.of, replies), strict=True):
            if reply:
                slots.count[slot] += len(reply)
                slots.tokens[slot, 1 + known[slot] : 1 + slots.count[slot]] = reply.ids
                unread[slot] = reply
                self._start_turn(slot, job)
            else:
                self.finished += 1
        self.listening = {}
        self._read(unread, known)
        for slot, reply in unread.items():
            slots.shift[slot] += reply.shift

    def _read(self, replies: dict[int, TokenPrompt], known: np.ndarray) -> None:
        """The cache has `known` tokens of each slot. Adds the one before its reply, and the reply up to its last."""
        # The call returns before the devices have read their arguments, so those must not change.
        program, slots = self._program, jax.tree.map(np.array, self._slots)
        images = [image for reply in replies.values() for image in reply.images]
        # Tokens that see one another have to be read together.
        keeps_images_whole, width = images and program.model.has_two_way_images, program.reply_width  # type: ignore[attr-defined]
        if keeps_images_whole:
            width = max(width, power_of_two(max(image.largest_part for image in images)))
        starts = dict.fromkeys(replies, -1)
        while starts:
            counts, stretches = np.zeros_like(known), []
            for slot, start in starts.items():
                reply, stop = replies[slot], min(start + width, len(replies[slot]) - 1)
                stop = reply.before_image(stop) if keeps_images_whole else stop
                counts[slot] = stop - start
                stretches.append(Stretch(reply, max(start, 0), stop, slot, place=int(start < 0)))
            is_real = np.arange(width) < counts[:, None]
            arguments = (slots, known, is_real, self._images.columns(stretches, is_real.shape))
            extent = program.extent(int(known[list(starts)].max()))
            self._cache = program.run(Program.extend, self._params, self._prompt_cache, self._cache, *arguments, extent)
            known = known + counts
            starts = {each.row: each.stop for each in stretches if each.stop < len(each.prompt) - 1}

    def _start(self, slot: int, index: int) -> None:
        job, slots = self._jobs[index], self._slots
        prompt = self._prompts[job.prompt]
        slots.tokens[slot, 0] = prompt[-1]
        slots.count[slot] = 0
        slots.prompt_row[slot] = self._rows[job.prompt]
        slots.prompt_length[slot] = len(prompt) - 1
        slots.shift[slot] = prompt.shift
        slots.identity[slot] = int(job.number) % 2**32, job.index_in_group
        self._start_turn(slot, index)

    def _start_turn(self, slot: int, job: int) -> None:
        slots = self._slots
        self.speaking[slot], slots.running[slot] = job, True
        self._turn_starts[slot] = slots.count[slot]
        slots.limit[slot] = min(slots.count[slot] + self._max_turn_tokens, self._max_new_tokens)

    def _free_rows(self) -> list[int]:
        jobs = (*self._waiting, *self.speaking.values(), *self.listening.values())
        in_use = {self._rows[self._jobs[job].prompt] for job in jobs}
        return [row for row in range(self._program.prompt_rows) if row not in in_use]

    def _prefill(self, free_rows: list[int]) -> None:
        """Computes as many of the next prompts as one batch holds."""
        batch = PromptBatch(self._program)
        for row in free_rows[: len(self._unread)]:
            if not batch.add(self._prompts[self._unread[0]], row):
                break
            prompt = self._unread.popleft()
            self._rows[prompt] = row
            self._waiting.extend(self._jobs_of[prompt])
        columns, copies, stretches = batch.arrays()
        columns |= self._images.columns(stretches, columns["input_ids"].shape)
        self._prompt_cache = self._program.run(Program.prefill, self._params, self._prompt_cache, columns, copies)
