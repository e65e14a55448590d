import base64
import json

import pytest

from tests.tiny_vlm import noise, tiny_vlm
from trainer.data import VisionPreference, VisionSFT
from trainer.errors import DataError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture
def load(folder, tmp_path):
    noise(0).save(tmp_path / "a.png")

    def load(cls, part, **columns):
        question = {"role": "user", "content": [{"type": "text", "text": "what"}, part]}
        chosen, rejected = ([question, {"role": "assistant", "content": text}] for text in ("it", "what"))
        row = {"messages": chosen} if cls is VisionSFT else {"chosen": chosen, "rejected": rejected}
        (tmp_path / "rows.jsonl").write_text(json.dumps(row | columns))
        return cls(path=str(tmp_path / "rows.jsonl"), processor=folder, batch_size=1).load()

    return load


@pytest.mark.parametrize("cls", [VisionSFT, VisionPreference])
def test_an_image_in_a_part_is_the_same_as_one_in_a_column(load, tmp_path, cls):
    expected = load(cls, {"type": "image"}, images=["a.png"])
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    for part in ({"type": "image", "image": "a.png"}, {"type": "image_url", "image_url": {"url": url}}):
        dataset = load(cls, part)
        assert (dataset.fingerprint, dataset.notes) == (expected.fingerprint, expected.notes)
    assert not any(note.startswith("1 ") for note in expected.notes)


def test_an_edited_image_is_read_again_and_a_web_address_is_refused(load, tmp_path):
    before = load(VisionSFT, {"type": "image", "path": "a.png"}).fingerprint
    noise(1).save(tmp_path / "a.png")
    assert load(VisionSFT, {"type": "image", "path": "a.png"}).fingerprint != before
    with pytest.raises(DataError, match="Save the image"):
        load(VisionSFT, {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}})
