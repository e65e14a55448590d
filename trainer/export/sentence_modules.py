"""Writes the files that make an exported encoder a model of sentence-transformers, as old versions read them too."""

from etils import epath

from trainer.export.configs import write_json
from trainer.hf import hub
from trainer.hf.sentence_modules import POOLING_FLAGS, READING, SETTINGS, SentenceModules


def write_pooling(modules: SentenceModules, width: int, folder: epath.Path) -> None:
    """Writes what the model decides: how its hidden states of this `width` become one vector."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    if modules.normalize:
        paths["Normalize"] = "2_Normalize"
    listed = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(paths.items())
    ]
    flags = {flag: mode == modules.pooling for mode, flag in POOLING_FLAGS.items()}
    write_json(folder / hub.MODULES, listed)
    write_json(folder / paths["Pooling"] / "config.json", {"word_embedding_dimension": width, **flags})


def write_reading(modules: SentenceModules, folder: epath.Path) -> None:
    """Writes what the pipeline decides: how a text is read. Embeddings are compared by cosine, as in training."""
    write_json(folder / READING, {"max_seq_length": modules.max_length, "do_lower_case": modules.lower_case})
    prompts = {"prompts": dict(modules.prompts), "default_prompt_name": modules.default_prompt_name}
    write_json(folder / SETTINGS, {"__version__": {}, **prompts, "similarity_fn_name": "cosine"})
