"""Answers lm-eval's three kinds of request. Text is tokenized and cut as lm-eval's `hf` model does it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from trainer.data.chat.tokenizer import Tokenizer
from trainer.data.example import Tally
from trainer.data.runner import Runner
from trainer.data.token_pipeline import TokenPipeline
from trainer.errors import ConfigError, DataError, blaming
from trainer.harness.likelihoods import Continuation, Likelihoods
from trainer.sampling.settings import SamplingSettings
from trainer.system import console
from trainer.train.runner import StepRunner
from trainer.train.state import TrainState

if TYPE_CHECKING:
    from lm_eval.api.instance import Instance

Response = tuple[float, bool] | float | str
"""To a request of the kind `loglikelihood`, `loglikelihood_rolling` or `generate_until`."""

STAND_INS: dict[str, Response] = {"loglikelihood": (-1.0, False), "loglikelihood_rolling": -1.0, "generate_until": "A"}

_FILTERS = ("top_k", "top_p", "min_p")
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1}


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Turns a request into tokens, of which the model reads at most `max_length`. It counts what it cuts."""

    tokenizer: Tokenizer
    max_length: int
    tally: Tally = dataclasses.field(default_factory=Tally)

    def continuation(self, request: "Instance") -> Continuation:
        text, sequel = request.args
        if text:
            # The two are tokenized together, and white space at the context's end belongs to the continuation.
            context = _encode_context(self.tokenizer, text.rstrip())
            tokens = _encode(self.tokenizer, text + sequel)[len(context) :]
        else:
            context, tokens = (), tuple(self.tokenizer.encode(sequel, add_special_tokens=False))
            if tokens[:1] == (self._start_id,):
                context, tokens = tokens[:1], tokens[1:]
        if not 1 <= len(tokens) <= self.max_length:
            raise DataError(f"the continuation has {len(tokens):,} tokens, and must have 1 to {self.max_length:,}.")
        context = self._last(context or (self._start_id,), self.max_length + 1 - len(tokens))
        return Continuation(context, tokens, question=(request.task_name, request.doc_id))

    def windows(self, request: "Instance") -> list[Continuation]:
        """Divides a document so that each of its tokens is scored once."""
        from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

        ids = list(_encode(self.tokenizer, *request.args))
        windows = map(make_disjoint_window, get_rolling_token_windows(ids, self._start_id, self.max_length, 1))
        return [Continuation(tuple(context), tuple(tokens), question=object()) for context, tokens in windows]

    def prompt(self, text: str, max_new_tokens: int) -> tuple[int, ...]:
        if max_new_tokens >= self.max_length:
            raise ConfigError(
                f"max_gen_toks={max_new_tokens} leaves no room for a prompt in max_length={self.max_length}. "
                "Lower it in gen_kwargs."
            )
        return self._last(_encode(self.tokenizer, text) or (self._start_id,), self.max_length - max_new_tokens)

    @property
    def _start_id(self) -> int:
        """What stands before a text that has no context."""
        for token in (self.tokenizer.bos_id, self.tokenizer.eos_id):
            if token is not None:
                return token
        raise ConfigError(f"{self.tokenizer.name} has neither a BOS nor an EOS token to start a text with.")

    def _last(self, context: tuple[int, ...], count: int) -> tuple[int, ...]:
        if len(context) > count:
            self.tally.count(f"requests lose the start of their context, to fit in max_length={self.max_length}")
        return context[-count:]


def _encode(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    return tuple(tokenizer.stream(text, append_eos=False))


_encode_context = functools.lru_cache(maxsize=1)(_encode)  # A question's choices come one after another.


class Responder:
    """Tokenizes and packs requests once, and answers them with any weights.

    Attributes:
        likelihoods: Scores the continuations and the windows of documents.
    """

    def __init__(
        self,
        requests: Sequence["Instance"],
        encoder: Encoder,
        model: StepRunner,
        *,
        rows_like: TokenPipeline,
        batch_size: int | None,
    ) -> None:
        self._requests, self._tokenizer, self._model = requests, encoder.tokenizer, model
        continuations: list[Continuation] = []
        self._spans: dict[int, slice] = {}  # For a request, where it lies among the continuations.
        self._prompts: dict[SamplingSettings, dict[int, Sequence[int]]] = collections.defaultdict(dict)
        for number, request in enumerate(console.track(requests, "Tokenizing request", len(requests))):
            encoder.tally.origin = f"{request.task_name}, document {request.doc_id}"
            with blaming(encoder.tally.origin):
                if request.request_type == "generate_until":
                    text, gen_kwargs = request.args
                    settings = _sampling_settings(gen_kwargs)
                    self._prompts[settings][number] = encoder.prompt(text, settings.max_new_tokens)
                else:
                    is_document = request.request_type == "loglikelihood_rolling"
                    parts = encoder.windows(request) if is_document else [encoder.continuation(request)]
                    self._spans[number] = slice(len(continuations), len(continuations) + len(parts))
                    continuations += parts
        with console.doing("Packing the requests"):
            self.likelihoods = Likelihoods(continuations, model, rows_like)
        self._samplers = {each: model.sampler(encoder.tokenizer, each, batch_size) for each in self._prompts}
        for settings, prompts in self._prompts.items():
            self._samplers[settings].check(list(prompts.values()))

    def __call__(self, state: TrainState, seed: int, title: str, heed_a_stop: Callable[[], None]) -> list[Response]:
        """Returns a response to each request, in order."""
        responses = self._scored(self._model.at(state), title, heed_a_stop)
        for settings in self._prompts:
            responses |= self._generated(settings, state, seed, title, heed_a_stop)
        return [responses[number] for number in range(len(self._requests))]

    def _scored(self, model: Runner, title: str, heed_a_stop: Callable[[], None]) -> dict[int, Response]:
        with console.Progress(f"{title}, batch", len(self.likelihoods.microbatches)) as progress:
            scores = self.likelihoods(model, functools.partial(_advance, progress, heed_a_stop))
        responses: dict[int, Response] = {}
        for number, span in self._spans.items():
            if self._requests[number].request_type == "loglikelihood_rolling":
                responses[number] = sum(log_likelihood for log_likelihood, _ in scores[span])
            else:
                (responses[number],) = scores[span]
        return responses

    def _generated(
        self, settings: SamplingSettings, state: TrainState, seed: int, title: str, heed_a_stop: Callable[[], None]
    ) -> dict[int, Response]:
        sampler, prompts = self._samplers[settings], self._prompts[settings]
        with console.Progress(f"{title}, answer", len(prompts)) as progress:
            on_progress = functools.partial(_advance, progress, heed_a_stop)
            completions = sampler(
                state.all_params, list(prompts.values()), seed=seed, numbers=list(prompts), on_progress=on_progress
            )
        return {number: completion.text for number, completion in zip(prompts, completions, strict=True)}


def _advance(progress: console.Progress, heed_a_stop: Callable[[], None], done: int) -> None:
    heed_a_stop()
    progress.update(done)


def _sampling_settings(gen_kwargs: dict[str, object]) -> SamplingSettings:
    from lm_eval.models.utils import normalize_gen_kwargs

    given = dict(normalize_gen_kwargs(gen_kwargs))
    if given.pop("do_sample") and not given.get("temperature"):
        raise ConfigError("do_sample=True needs a temperature above 0. Give one in gen_kwargs.")
    settings = SamplingSettings(
        max_new_tokens=given.pop("max_gen_toks"),
        temperature=float(given.pop("temperature", 0)),
        stop=tuple(filter(None, given.pop("until"))),
        **{name: given.pop(name) for name in _FILTERS if name in given},
    )
    for name, value in given.items():
        if name not in _WITHOUT_EFFECT or value != _WITHOUT_EFFECT[name]:
            raise ConfigError(
                f"generating with {name}={value!r} is not implemented. The settings are until, max_gen_toks, "
                f"do_sample, temperature, {', '.join(_FILTERS)}."
            )
    return settings
