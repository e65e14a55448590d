"""The text model of each kind of multimodal checkpoint, as transformers saves it."""

import re

import numpy as np
import pytest

import trainer
from tests.decoding import load
from tests.export.test_carried import contents
from tests.families import CASES
from tests.parity.decoders import make, reload, their_logits, with_trained_adapters
from trainer.errors import DataError, ModelError
from trainer.models.decoder.families import MULTIMODAL

peft = pytest.importorskip("peft")


@pytest.mark.slow
@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_export_carries_the_other_weights_and_images_are_refused(name, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "export"
    theirs = make(name, source)
    model = trainer.models.Decoder(pretrained=str(source), lora_rank=2)
    model.export(with_trained_adapters(load(model)), folder)
    before, after = contents(source), contents(folder)
    others = [
        key for key in before if not re.search(r"(language|text)_model|lm_head|^model\.(layers|embed_tokens|norm)", key)
    ]
    assert before.keys() == after.keys() and others and all(before[key] == after[key] for key in others)

    merged = reload(folder, CASES[name].auto)
    assert type(merged) is type(theirs) and merged.config.architectures == [type(theirs).__name__]
    assert np.abs(their_logits(merged) - their_logits(theirs)).max() > 0.1
    adapted = peft.PeftModel.from_pretrained(theirs, folder / "adapter")
    np.testing.assert_allclose(their_logits(adapted), their_logits(merged), atol=2e-5)

    with pytest.raises(DataError, match="stands for an image"):
        model.sampler().check([[1, theirs.config.image_token_id]])
    if name in ("gemma4_unified", "mistral3"):
        with pytest.raises(ModelError, match="images are implemented only for"):
            trainer.data.VisionSFT(source=[{}], processor=str(source), batch_size=1).load()
