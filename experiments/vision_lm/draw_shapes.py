"""Draws the built-in sample: python experiments/vision_lm/draw_shapes.py configs/samples/shapes.parquet"""

import io
import itertools
import sys

import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple")
BACKGROUNDS = ("white", "black")
SHAPES = ("square", "circle", "triangle")
CORNERS = {"top left": (2, 2), "top right": (14, 2), "bottom left": (2, 14), "bottom right": (14, 14)}


def draw(colour: str, background: str, shape: str, corner: str) -> dict:
    image = Image.new("RGB", (32, 32), background)
    pen, (x, y) = ImageDraw.Draw(image), CORNERS[corner]
    if shape == "triangle":
        pen.polygon([(x, y + 15), (x + 8, y), (x + 15, y + 15)], colour)
    else:
        (pen.rectangle if shape == "square" else pen.ellipse)((x, y, x + 15, y + 15), colour)
    contents = io.BytesIO()
    image.save(contents, "PNG", compress_level=0)  # Parquet compresses them better, all together.
    return {"image": contents.getvalue(), "text": f"{colour} {shape} on {background}, {corner}"}


if __name__ == "__main__":
    rows = list(itertools.starmap(draw, itertools.product(COLOURS, BACKGROUNDS, SHAPES, CORNERS)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sys.argv[1], compression="zstd", compression_level=19)
