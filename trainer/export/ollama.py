"""Writes the `Modelfile` with which Ollama serves a chat model as it was trained.

The pipeline begins it, since it knows the chat template, and the model's export finishes it. Without one, Ollama takes
the most similar of its own templates. It names a GGUF file from llama.cpp's converter, and not the export's weights,
because Ollama's own converter gives many tokenizers the wrong rule for splitting words.
"""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from trainer.export.configs import read_json
from trainer.export.go_template import ChatFormat, Render
from trainer.export.tokenizer import say_if_no_bos
from trainer.hf import hub
from trainer.system import console, files

_FILE = "Modelfile"
_TITLE = "# For Ollama: the chat template and the end tokens that this model was trained with."
_NOTE = "# Note: "
_CONVERT = "python PATH/TO/llama.cpp/convert_hf_to_gguf.py . --outfile model.gguf"
_DROP_BOS = "llama-quantize --override-kv tokenizer.ggml.add_bos_token=bool:false model.gguf model-no-bos.gguf COPY"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def begin_modelfile(
    folder: epath.Path, render: Render, *, variables: Mapping[str, Any], added_bos: str | None, ends: Sequence[str]
) -> None:
    """Writes all that depends on the chat template. If that can't be restated, the file only says so.

    Args:
        folder: Where to write.
        render: Gives the prompt for a chat, as in training.
        variables: The chat template's variables that `render` sets.
        added_bos: The token that the tokenizer puts before every text, if any. Both servers then put it there too.
        ends: The tokens that end an answer.
    """
    notes, commands, weights = [], [_CONVERT], "model.gguf"
    if variables:
        given = shlex.quote(json.dumps(dict(variables), default=str))
        notes.append(f"To prompt the model as it was trained, give llama-server --chat-template-kwargs {given}.")

    if (chat_format := ChatFormat.of(render)) is None:
        notes.append("The chat template can't be restated for Ollama, so the Modelfile is empty. Use llama-server.")
        _write(folder, [_TITLE, *(_NOTE + note for note in notes)])
        return
    notes += [f"The template for Ollama is not exact. {difference}" for difference in chat_format.differences]

    if added_bos and (shortened := chat_format.without_first(added_bos)):
        chat_format = shortened
    elif added_bos:
        commands.append(_DROP_BOS)
        weights = "model-no-bos.gguf"
        notes.append(
            f"Chats were trained without {added_bos} at the start, where llama.cpp and Ollama would put it. "
            f"Serve {weights}, which the commands in the Modelfile make."
        )

    lines = [
        _TITLE,
        "# Run these commands in this folder:",
        *(f"#   {command}" for command in [*commands, "ollama create NAME"]),
        *(_NOTE + note for note in notes),
        f"FROM ./{weights}",
        f'TEMPLATE """{chat_format.go_template()}"""',
        *(f'PARAMETER stop "{end}"' for end in ends),
    ]
    _write(folder, lines)


def finish_modelfile(folder: epath.Path, model_type: str, *, is_language_model: bool) -> None:
    """Adds the settings for sampling to the pipeline's Modelfile, or removes it if Ollama can't chat with the model."""
    lines = files.read(folder / _FILE).decode().splitlines() if files.exists(folder / _FILE) else []
    if lines[:1] != [_TITLE]:
        return
    if not is_language_model:
        files.delete(folder / _FILE)
        return
    say_if_no_bos(folder)
    if model_type.startswith("gemma4"):
        lines.append(f"{_NOTE}Ollama gives Gemma 4 a chat template of its own, and ignores the one in the Modelfile.")
    for line in lines:
        if line.startswith(_NOTE):
            console.say(line.removeprefix(_NOTE))

    given = read_json(folder / hub.GENERATION)
    # Ollama's default penalty of 1.1 would change even a greedy answer.
    settings = {"repeat_penalty": given.get("repetition_penalty") or 1.0}
    settings |= {name: given[name] for name in _SAMPLING if given.get(name) is not None}
    _write(folder, [*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items())])


def _write(folder: epath.Path, lines: Sequence[str]) -> None:
    files.write_atomically(folder / _FILE, "".join(f"{line}\n" for line in lines).encode())
