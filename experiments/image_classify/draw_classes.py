"""Draws the built-in sample: python experiments/image_classify/draw_classes.py configs/samples/shape_classes.parquet"""

import io
import json
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw

SHAPES = ("circle", "cross", "triangle")
COLOURS = ("red", "green", "orange", "violet", "white")


def draw(label: int, rng: np.random.Generator) -> dict:
    image = Image.new("RGB", (32, 32), "black")
    pen, colour, side = ImageDraw.Draw(image), str(rng.choice(COLOURS)), int(rng.integers(12, 22))
    x, y = rng.integers(2, 30 - side, 2).tolist()
    if SHAPES[label] == "circle":
        pen.ellipse((x, y, x + side, y + side), colour)
    elif SHAPES[label] == "cross":
        pen.line((x, y, x + side, y + side), colour, 3)
        pen.line((x + side, y, x, y + side), colour, 3)
    else:
        pen.polygon([(x, y + side), (x + side // 2, y), (x + side, y + side)], colour)
    contents = io.BytesIO()
    image.save(contents, "PNG", compress_level=0)  # Parquet compresses them better, all together.
    return {"image": {"bytes": contents.getvalue(), "path": None}, "label": label}


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    features = {"image": {"_type": "Image"}, "label": {"names": SHAPES, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.Table.from_pylist([draw(number % len(SHAPES), rng) for number in range(240)], metadata=metadata)
    pyarrow.parquet.write_table(table, sys.argv[1], compression="zstd", compression_level=19)
