import numpy as np
import pytest
from PIL import Image

from tests.tiny_vlm import file_of, noise
from trainer.data.images.reading import read_image
from trainer.errors import DataError


@pytest.mark.parametrize(
    ("mode", "color", "kind", "expected"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("I;16", 32896, "PNG", (128, 128, 128)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 51), "PNG", (204, 204, 204)),
    ],
)
def test_every_mode_becomes_the_rgb_that_a_viewer_shows(mode, color, kind, expected):
    assert read_image(file_of(Image.new(mode, (8, 8), color), kind)).getpixel((3, 3)) == expected


def test_an_exif_rotation_is_applied():
    image, exif = noise(0), Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(read_image(file_of(image, exif=exif)), np.rot90(image, -1))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("/no/such.jpg", "doesn't exist"),
        (b"text", "not in an image format"),
        (file_of(noise(0), "JPEG")[:900], "can't be decoded"),
        (file_of(Image.new("1", (10_000, 9_000))), "more than 80,000,000 pixels"),
    ],
    ids=["missing", "no image", "truncated", "huge"],
)
def test_a_bad_image_is_named(reference, message):
    with pytest.raises(DataError, match=message):
        read_image(reference)
