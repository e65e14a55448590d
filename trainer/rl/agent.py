"""Plays episodes: the sampler writes the turns, and tools or an environment answer them.

Every host reads the turns and keeps the episodes. Only the first runs the user's code, and shares its results.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from trainer.core.trees import Tree
from trainer.data.chat import replies
from trainer.data.chat.columns import Columns
from trainer.data.chat.messages import text_as_chat
from trainer.data.chat.responses import Malformed, ResponseReader, checked_calls
from trainer.data.chat.rows import Row
from trainer.data.chat.tool_calls import Message
from trainer.data.example import Tally
from trainer.data.images.packing import ImageInfo
from trainer.data.images.prompts import has_image, images_in_parts, without_images
from trainer.data.readers import Record
from trainer.data.tasks.chat_encoder import ChatEncoder
from trainer.data.tasks.prompts import Prompt
from trainer.errors import ConfigError, DataError, TrainingError
from trainer.rl import responding
from trainer.rl.environments import AgentSettings, Environments, NeedsMainThread, Seat, Task
from trainer.rl.episodes import Ending, Episode, agent_metrics, distinct_prompts, last_text, opening
from trainer.rl.responding import Calls, Response
from trainer.sampling.sampler import Completion, Sampler
from trainer.sampling.scheduler import Job
from trainer.system import console, hosts, threads

T = TypeVar("T")

_LONGEST_OPENING = 32  # The most tokens with which a template opens a thought.


class Start(NamedTuple):
    """Episodes before their first turn: each one's prompt and, on the first host of an agent, its seat."""

    rows: list[Prompt]
    seats: list[Seat]


class Agent:
    """All that is the same for a pipeline's episodes.

    Args:
        encoder: The pipeline's way from a row to its tokens.
        environments: Its tools and environments. By default it has none, and each episode is one turn.
    """

    def __init__(self, encoder: ChatEncoder, environments: Environments | None = None) -> None:
        self.environments = environments or Environments(AgentSettings(), None)
        self.settings, self.encoder, self.tokenizer = self.environments.settings, encoder, encoder.tokenizer
        self.replies = replies.Replies(self.tokenizer, as_text=encoder.special_tokens_as_text is not False)
        schemas = [schema for schemas in self.environments.schemas.values() for schema in schemas]
        self.has_tools, self._warned = bool(schemas), set[str]()
        if self.settings._is_agent and not self.tokenizer.has_chat_template:
            raise ConfigError(f"an episode is a chat, and {self.tokenizer.name} has no template. Set chat_template.")
        self.reader = (
            ResponseReader.for_calls(self.tokenizer, self.settings.response_template, schemas[0])
            if schemas
            else ResponseReader.of(self.tokenizer, self.settings.response_template)
        )

    def play(
        self,
        sampler: Sampler,
        params: Tree,
        rows: Sequence[Prompt],
        n: int,
        *,
        seed: int,
        numbers: Iterable[int] | None = None,
        encodings: dict[str, np.ndarray] | None = None,
        on_progress: Callable[[int], object] = lambda done: None,
    ) -> list[Episode]:
        """`n` episodes for the first row, then `n` for the second, and so on. The options are as for the sampler."""
        groups = Job.groups(range(len(rows)) if numbers is None else numbers, n)
        while True:
            match = _Match(self, sampler, self.start([row for row in rows for _ in range(n)]), on_progress)
            with contextlib.suppress(_PlayAgain):
                return match.play(params, groups, seed, encodings)
            # What the code did before it refused can't be undone, so all episodes start again.
            self.environments.leave_threads()
            console.say("A tool or the environment needs the main thread, so plain functions now run one at a time.")

    def stand_ins(self, sampler: Sampler, rows: Sequence[Prompt], texts: Sequence[str], n: int) -> list[Episode]:
        """`n` episodes for each row in which the model says its text, for a trial before training.

        With environments, only one row for each is taken, and its episodes have the same object. No tool is run.
        """
        if self.settings._factories:
            by_kind = {
                self.environments.kind_of(row.columns): (row, text)
                for row, text in zip(rows[::-1], texts[::-1], strict=True)
            }
            rows, texts = zip(*by_kind.values(), strict=True)
        match = _Match(self, sampler, self.start(rows, is_trial=True))
        if self.settings._is_agent:  # The callers have checked the prompts as the data has them.
            sampler.check([self.prompt(episode.row) for episode in match.episodes])
        for episode, text in zip(match.episodes, texts, strict=True):
            ids = self.tokenizer.encode(text, add_special_tokens=False)
            episode.add(ids, [{"role": "assistant", "content": text}], [text], sampled=True)
        return [episode for episode in match.finish() for _ in range(n)]

    def check_replies(self) -> None:
        """Tries the chat template on an observation, and says if a server will show the model less than training."""
        if self.settings.step_environment is None:
            return
        try:
            self.replies.ids([{"role": "user", "content": "An observation."}], {}, is_closed=True)
        except (DataError, ValueError) as error:
            raise ConfigError(
                f"the chat template of {self.tokenizer.name} can't go on after an answer: {error}"
            ) from None
        if replies.drops_reasoning(self.tokenizer):
            console.say(
                "An episode keeps the thoughts of its earlier turns. The chat template drops them after a user's "
                "message, so a server that renders each turn anew shows the model less."
            )

    def prompt(self, row: Prompt) -> Sequence[int]:
        """What the sampler continues for a row."""
        return self.encoder.with_images(row.ids, row.images)

    def images_in(self, messages: Sequence[Message]) -> list[ImageInfo]:
        """The images that the user's code has put into these messages."""
        if not (references := images_in_parts(messages)):
            return []
        if self.encoder.images is None:
            raise TrainingError("a tool or the environment returned an image, but the model reads only text.")
        return self.encoder.images.inspect(references)

    def rendered(
        self, messages: list[Message], images: Sequence[ImageInfo], row: Prompt, *, is_closed: bool
    ) -> tuple[list[Message], list[int]]:
        """A reply as the model sees it, and its tokens."""
        markers = list(map(self.encoder.images.placeholder, images)) if self.encoder.images else []
        ids = functools.partial(
            self.replies.ids, variables=self.variables(row.columns), is_closed=is_closed, images=markers
        )
        try:
            return messages, ids(messages)
        except DataError:
            if not images or messages[0]["role"] != "tool":
                raise
        self.warn_once(
            "tool images", "The chat template shows no image in a tool's result, so a user's message shows it."
        )
        texts = [{**message, "content": last_text([message])} for message in messages]
        messages = [*texts, {"role": "user", "content": [{"type": "image"} for _ in images]}]
        return messages, ids(messages)

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        return agent_metrics(episodes, with_tools=self.has_tools) if self.settings._is_agent else {}

    def variables(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """What the chat template gets for this row, beside the messages."""
        variables = {
            **self.encoder.chat_template_kwargs,
            **Columns(self.environments.without_tools(Record(dict(columns))), Tally()).variables,
        }
        return self.environments.with_tools(variables, columns)

    def start(self, rows: Sequence[Prompt], *, is_trial: bool = False) -> Start:
        """Resets an environment for each row. That goes one after another, since they may share a random generator."""
        if not self.settings._is_agent:
            return Start(list(rows), [])
        kinds, start = [self.environments.kind_of(row.columns) for row in rows], Start([], [])

        def reset() -> list[str | list[Message]]:
            start.seats.extend(self.environments.seats(kinds))
            return list(map(responding.reset, start.seats, rows, kinds))

        additions = hosts.on_first(reset)
        for (row, added), episodes in itertools.groupby(zip(rows, additions, strict=True)):
            start.rows.extend([self._fitted(row, added, is_trial)] * len(list(episodes)))
        return start

    def _fitted(self, row: Prompt, added: str | list[Message], is_trial: bool) -> Prompt:
        """A round can't drop a row, so what the environment adds is cut if it must be."""
        started, limit = self._with(row, added), self.encoder.max_length
        if responding.lacks_question(started.prompt):
            raise DataError(f"the data's {row.place} has no prompt, and the environment's `reset` gave none.")
        if len(started.ids) <= limit or not added:
            return started
        problem = f"with what `reset` adds, the prompt of the data's {row.place} has {len(started.ids):,} tokens"
        if is_trial:
            raise ConfigError(f"{problem}. Raise train_ds.max_length, which is {limit:,}.")
        self.warn_once("reset", f"Note: {problem}. Such text is cut to fit train_ds.max_length={limit:,}.")
        kept = limit
        while len(started.ids) > limit and kept:
            started = self._with(row, _with_texts(added, functools.partial(self.replies.shortened, most_tokens=kept)))
            kept = max(kept // 2, kept - (len(started.ids) - limit))
        return started if len(started.ids) <= limit else self._with(row)

    def _with(self, row: Prompt, added: str | Sequence[Message] = "") -> Prompt:
        """The row as the model sees it: with its tools, and with what its environment's `reset` added."""
        chat = list(text_as_chat(row.prompt, "user") if isinstance(row.prompt, str) else row.prompt)
        start = chat.pop() if chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls") else None
        is_step = self.settings.step_environment is not None
        images = list(row.images)
        if not isinstance(added, str):
            chat = [*(chat[:-1] if responding.lacks_question(chat) else chat), *map(without_images, added)]
            images += self.images_in(added)
        elif added and is_step and chat[-1]["role"] != "user":
            chat.append({"role": "user", "content": added})
        elif added:
            before = last_text(chat)
            added = "\n\n" + added if is_step and before else added  # TRL puts nothing between.
            content = [*chat[-1]["content"], {"type": "text", "text": added}] if has_image(chat[-1]) else before + added
            chat[-1] = {**chat[-1], "content": content}
        read = Row(
            prompt=tuple(chat),
            completions=(),
            record=Record({"images": [image["reference"] for image in images]}),
            variables=self.variables(row.columns),
            answer_start=start,
        )
        ids = self.encoder.prompt_ids(read, Tally(origin=row.place))
        return dataclasses.replace(row, ids=ids, images=images, prompt=[*chat, start] if start else chat)

    def warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            console.say(text)


class _PlayAgain(Exception):
    """Every host raises this where the first one met `NeedsMainThread`."""


class _Match:
    """Some episodes in progress. It is the sampler's `Partner`."""

    def __init__(
        self, agent: Agent, sampler: Sampler, start: Start, on_progress: Callable[[int], object] = lambda done: None
    ) -> None:
        self._agent, self._sampler, self._settings = agent, sampler, agent.settings
        self.max_turn_tokens = agent.settings.max_turn_tokens
        self._kinds = [agent.environments.kind_of(row.columns) for row in start.rows]
        self._seats, self._on_progress, self._finished = start.seats, on_progress, 0
        self._tasks: dict[int, Task[Response]] = {}
        self._calls: list[Calls] = []
        self._last_turns: list[int] = []  # Their episodes are over, but for what the user's code makes of them.
        self.episodes = [Episode(row) for row in start.rows]
        for episode, seat in zip(self.episodes, self._seats, strict=False):
            episode.environment = seat.environment
        if agent.settings.step_environment:  # Without a reward, never reaching `step` would beat a wrong answer.
            for job in range(len(self.episodes)):
                self._reward(job, 0.0)

    def play(
        self, params: Tree, groups: Sequence[Job], seed: int, encodings: dict[str, np.ndarray] | None
    ) -> list[Episode]:
        def on_progress(done: int) -> None:
            self._finished = done
            self._on_progress(done)

        rows, prompt_of = distinct_prompts(self.episodes, 1 + groups[-1].index_in_group)
        prompts = list(map(self._agent.prompt, rows))
        jobs = [job._replace(prompt=prompt) for job, prompt in zip(groups, prompt_of, strict=True)]
        partner = self if self._settings._is_agent else None
        turns = self._sampler.run_jobs(
            params, prompts, jobs, seed=seed, partner=partner, encodings=encodings, on_progress=on_progress
        )
        if partner is None:
            for index, turn in enumerate(turns):
                self.hear(index, turn)
        return self.finish()

    def hear(self, job: int, turn: Completion) -> bool:
        episode, settings = self.episodes[job], self._settings
        message, text, calls = self._read(job, turn)
        episode.add(turn.ids, [message], [text], sampled=True)
        episode.log_probs += turn.log_probs
        episode.counts.update(turns=1, cut_turns=not turn.ended)
        episode.ending = Ending.ANSWERED if turn.ended else Ending.TOKEN_LIMIT
        has_room, has_turns = self._room(episode) > 0, episode.counts["turns"] != settings.max_turns
        if calls is None and not (has_room or turn.ended):  # It was cut in the middle of a call.
            calls = []
        if calls != []:
            if not has_turns or episode.counts["iterations"] == settings.max_tool_calling_iterations:
                episode.ending = Ending.TURN_LIMIT if turn.ended or has_room else Ending.TOKEN_LIMIT
                return False
            episode.counts.update(iterations=1, calls=1 if calls is None else len(calls))
        elif settings.step_environment is None:
            return False
        if hosts.is_first():
            self._tasks[job] = self._answer(self._seats[job], calls, message["content"])
        if not (has_room and has_turns):
            self._last_turns.append(job)
        return has_room and has_turns

    def replies(self, jobs: Sequence[int]) -> list[Sequence[int]]:
        responses = self._on_first(lambda: [self._fitted(job, self._result(self._tasks.pop(job))) for job in jobs])
        return [self._reply(job, response) for job, response in zip(jobs, responses, strict=True)]

    def finish(self) -> list[Episode]:
        if self._settings._is_agent:
            self.replies(self._last_turns)
            for job, reward in enumerate(self._on_first(self._final_rewards)):
                self._reward(job, reward)
            self._warn_of_broken_tools()
        return self.episodes

    def _on_first(self, action: Callable[[], list[T]]) -> list[T]:
        def attempt() -> list[T] | None:
            try:
                return action()
            except NeedsMainThread:
                for task in self._tasks.values():  # They must not go on beside the next attempt.
                    task.wait(self._heed_a_stop)
                return None

        if (results := hosts.on_first(attempt)) is None:
            raise _PlayAgain
        return results

    def _result(self, task: Task[T]) -> T:
        task.wait(self._heed_a_stop)
        return task.result()

    def _heed_a_stop(self) -> None:
        if jax.process_count() == 1:  # Several hosts agree on a stop, which they can't while one of them waits.
            self._on_progress(self._finished)

    # A turn, and its reply.

    def _read(self, job: int, turn: Completion) -> tuple[Message, str, list[Message] | None]:
        """The turn as a message and as text, and the calls to run. Those are `None` if one is malformed.

        Special tokens stay in the text. They are trained like any other, and some templates mark a thought with them.
        """
        agent, sampler, episode = self._agent, self._sampler, self.episodes[job]
        context, prompt = [*episode.row.ids, *episode.ids], episode.row.prompt
        before = sampler.text(context[-_LONGEST_OPENING:] if episode.ids else context, skip_special_tokens=False)
        opened, sampled = (
            opening(before, "" if episode.ids else prompt),
            sampler.answer_text(turn.ids, skip_special_tokens=False),
        )
        plain = {"role": "assistant", "content": opened + sampled}
        if agent.reader is None or isinstance(prompt, str):
            return plain, plain["content"], []
        has_tools = bool(agent.environments.schemas[self._kinds[job]])
        known = range(agent.tokenizer.vocab_size)
        ids = [token for token in (turn.ids[:-1] if turn.ended else turn.ids) if token in known]
        is_stopped = turn.ended and turn.ids[-1] not in sampler.end_ids  # A stop string may begin inside a token.
        tools = agent.variables(episode.row.columns).get("tools")
        try:
            message = agent.reader.read(
                sampled if is_stopped else ids, [t for t in context if t in known], opened, tools
            )
            calls = checked_calls(message) if has_tools else []
        except Malformed:
            return plain, plain["content"], None if has_tools else []
        return message | ({"tool_calls": calls} if calls else {}), plain["content"], calls

    def _answer(self, seat: Seat, calls: list[Message] | None, text: str) -> Task[Response]:
        work: Callable[[], Response]
        if calls is None:
            return Task(responding.malformed, in_background=False)
        if calls:
            self._calls.append(Calls(seat, calls, self._settings.tool_timeout))
            work = self._calls[-1]
            functions = [seat.tools.get(call["function"]["name"]) for call in calls]
        else:
            work, functions = functools.partial(responding.step, seat, text), [seat.environment.step]
        return Task(work, in_background=self._agent.environments.uses_threads or all(map(threads.is_async, functions)))

    def _fitted(self, job: int, response: Response) -> Response:
        """A text that is too long leaves the model room to go on. An image that can't be shown is a failure."""
        agent, limit = self._agent, self._settings.max_tool_result_tokens or self._sampler.max_new_tokens
        share = self._room(self.episodes[job]) // (2 * max(1, len(response["messages"])))

        def shortened(text: str) -> str:
            if agent.replies.shortened(text, limit) == text:
                return text
            response["faults"].append("cut_replies")
            return agent.replies.shortened(text, min(limit, share))

        def shown(message: Message) -> Message:
            try:
                for image in agent.images_in([message]):
                    assert agent.encoder.images is not None
                    agent.encoder.images.placeholder(image)
            except DataError as error:
                agent.warn_once("image", f"Note: a reply's image was replaced by its error: {error}")
                response["faults"].append("failure")
                return {**message, "content": str({"error": str(error)})}
            return _with_text(message, shortened)

        response["messages"] = list(map(shown, response["messages"]))
        return response

    def _reply(self, job: int, response: Response) -> Sequence[int]:
        """Adds the response to the episode. Returns its tokens, or none if the episode is over."""
        agent, episode, messages = self._agent, self.episodes[job], response["messages"]
        episode.counts.update(response["faults"], replies=len(messages))
        self._reward(job, response["reward"])
        if episode.is_cut and not self._room(episode):
            return []
        if response["done"]:
            episode.ending = Ending.DONE
        elif episode.counts["turns"] == self._settings.max_turns:
            episode.ending = Ending.TURN_LIMIT
        else:
            is_closed = episode.ids[-1] in self._sampler.end_ids
            images = agent.images_in(messages)
            messages, ids = agent.rendered(
                list(map(without_images, messages)), images, episode.row, is_closed=is_closed
            )
            if len(ids) > self._room(episode):
                episode.ending = Ending.RESULT_TOO_LONG
                return []
            episode.add(ids, messages, list(map(_shown, messages)), sampled=False)
            episode.images += images
            episode.ending = Ending.TOKEN_LIMIT  # Unless there is room for another turn.
            return agent.encoder.with_images(ids, images) if self._room(episode) else []
        return []

    def _room(self, episode: Episode) -> int:
        return self._sampler.max_new_tokens - len(episode.ids)

    # The end.

    def _reward(self, job: int, value: float | None) -> None:
        if value is not None and (name := self._agent.environments.reward_names.get(self._kinds[job])):
            rewards = self.episodes[job].rewards
            rewards[name] = rewards.get(name, 0.0) + value

    def _final_rewards(self) -> list[float | None]:
        rewarding = {job: seat for job, seat in enumerate(self._seats) if hasattr(seat.environment, "get_reward")}
        tasks = {
            job: Task(
                functools.partial(responding.final_reward, seat),
                in_background=threads.is_async(seat.environment.get_reward),
            )
            for job, seat in rewarding.items()
        }
        return [self._result(tasks[job]) if job in tasks else None for job in range(len(self._seats))]

    def _warn_of_broken_tools(self) -> None:
        errors: dict[str, list[str | None]] = {}
        for name, error in (outcome for calls in self._calls for outcome in calls.outcomes):
            errors.setdefault(name, []).append(error)
        for name, of_calls in errors.items():
            if all(of_calls):
                title = f"All {len(of_calls):,} calls of the tool {name!r} failed in a round. The first"
                self._agent.warn_once(f"tool {name}", console.quoted(title, str(of_calls[0])))


def _with_texts(added: str | list[Message], change: Callable[[str], str]) -> str | list[Message]:
    if isinstance(added, str):
        return change(added)
    return [_with_text(message, change) for message in added]


def _with_text(message: Message, change: Callable[[str], str]) -> Message:
    if isinstance(content := message["content"], str):
        return {**message, "content": change(content)}
    return {
        **message,
        "content": [{**part, "text": change(part["text"])} if "text" in part else part for part in content],
    }


def _shown(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "[image]") for part in content)
