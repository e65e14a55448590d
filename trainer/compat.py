"""Keeps the import paths of release 0.1.0 working: importing a module by its old name gives the module itself."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types

MOVED = {
    "data.text.causal": "tokens.layout",
    "data.text.completion_pipeline": "data.tasks.completion_pipeline",
    "data.text.layouts": "data.chat.rows",
    "data.text.messages": "data.chat.messages",
    "data.text.padded_preference": "data.tasks.padded_preference",
    "data.text.plain_text": "data.tasks.plain_text",
    "data.text.preference": "data.tasks.preference",
    "data.text.seq2seq_preference": "data.tasks.seq2seq_preference",
    "data.text.sft": "data.tasks.sft",
    "data.text.splitting": "data.chat.splitting",
    "data.text.tokenizer": "data.chat.tokenizer",
    "data.text.truncation": "data.chat.truncation",
    "data.vision.caption_folder": "data.images.caption_folder",
    "data.vision.codebook": "data.images.codebook",
    "data.vision.pretokenized": "data.images.codes",
    "data.vision.vision_text": "data.tasks.vision_text",
    "data.vlm.markers": "data.images.markers",
    "data.vlm.pipelines": "data.tasks.vision_chat",
    "data.vlm.tiling": "data.images.tiles",
    "from_root": "core.from_root",
    "hub": "hf.hub",
    "keys": "core.keys",
    "losses.containers": "losses",
    "losses.functions": "losses.easydel.functions",
    "losses.padded_pairs": "losses.easydel.pair_functions",
    "losses.pair_losses": "losses.preference.pair_losses",
    "losses.pairs": "losses.preference.pairs",
    "losses.task_functions": "losses.easydel.task_functions",
    "losses.token_scores": "tokens.scores",
    "metrics.everyday": "metrics.basic",
    "microbatches": "core.microbatches",
    "model_hooks": "models.hooks",
    "models.attention": "models.layers.attention",
    "models.encoder_families": "models.encoder.families",
    "models.encoder_stack": "models.encoder.stack",
    "models.families": "models.decoder.families",
    "models.loading": "hf.loading",
    "models.reward": "models.decoder.reward",
    "models.sampling": "models.decoder.sampling",
    "models.scoring": "models.layers.scoring",
    "models.stack": "models.decoder.stack",
    "models.t5_stack": "models.t5.stack",
    "models.vision_encoder": "models.vlm.vision_encoder",
    "models.vision_language": "models.vlm.model",
    "models.weight_names": "hf.weight_names",
    "sharding": "train.sharding",
    "states": "core.states",
}
_GONE_PACKAGES = ("data.text", "data.vision", "data.vlm")


class OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        package, _, old = name.partition(".")
        if package == "trainer" and (old in MOVED or old in _GONE_PACKAGES):
            return importlib.machinery.ModuleSpec(name, self, is_package=old in _GONE_PACKAGES)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        if new := MOVED.get(module.__name__.partition(".")[2]):
            sys.modules[module.__name__] = importlib.import_module(f"trainer.{new}")
