"""Encodes single rows, and shows the result as text."""

import itertools

from trainer.data.example import Tally
from trainer.data.readers import Record


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def chat(*contents):
    """User and assistant in turn."""
    return [speaker(content) for speaker, content in zip(itertools.cycle([user, assistant]), contents)]


def encode(pipeline, **values):
    """The row's sequences, and the tally's lines as one text."""
    tally = Tally()
    pieces = [piece for example in pipeline.encode(Record(values), tally) for piece in example.pieces()]
    return pieces, "\n".join(tally.lines())


def report(pipeline, **values):
    return encode(pipeline, **values)[1]


def pair(pipeline, **values):
    """The prompt, the chosen and the rejected completion."""
    (example,), _ = encode(pipeline, **values)
    ids, branches = example.tokens["input_ids"], example.tokens["branch_ids"]
    return tuple(pipeline.loaded_tokenizer.decode(ids[branches == branch]) for branch in range(3))


def marked(pipeline, **values):
    """Each of the row's examples, with its targets between « and »."""

    def show(tokens):
        runs = itertools.groupby(zip(tokens["input_ids"], tokens["labels"], strict=True), lambda pair: pair[1] >= 0)
        texts = [(is_target, pipeline.loaded_tokenizer.decode(token for token, _ in run)) for is_target, run in runs]
        return "".join(f"«{text}»" if is_target else text for is_target, text in texts)

    return [show(example.tokens) for example in encode(pipeline, **values)[0]]
