import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from trainer.data.chat.tokenizer import encode_in_pieces

WORDS = ["the", "then", "other", " ", " ", " ", "  ", "\n", "12345", "天气", "🙂", "é", ".", "</s>"]


def random_text(seed, words):
    return "".join(random.Random(seed).choices(WORDS, k=words))


@pytest.mark.parametrize("kind", ["bytes", "bytes after a space", "metaspace", "one word"])
def test_pieces_give_the_ids_of_the_whole(monkeypatch, kind):
    monkeypatch.setattr("trainer.data.chat.tokenizer.PIECE_SIZE", 400)
    monkeypatch.setattr("trainer.data.chat.tokenizer._MARGIN", 80)
    backend = tokenizers.Tokenizer(models.BPE())
    if kind == "one word":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind != "bytes")
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator([random_text(0, 500)], trainer)
    sizes = []

    def encode(text):
        sizes.append(len(text))
        encoded = backend.encode(text)
        return {"input_ids": encoded.ids, "offset_mapping": encoded.offsets}

    for seed in range(5):
        text = random_text(seed, 3000)
        assert list(encode_in_pieces(encode, text)) == backend.encode(text).ids
    assert max(sizes) == 400


def test_a_long_text_keeps_its_special_tokens_and_every_character(sft):
    tokenizer, text = sft().loaded_tokenizer, "xy🙂" * 40_000
    assert tokenizer.encode(text) == tokenizer.hf.encode(text, verbose=False)
