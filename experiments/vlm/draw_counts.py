"""Draws the built-in sample: python experiments/vlm/draw_counts.py configs/samples/shape_counts.parquet"""

import io
import itertools
import random
import sys

import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple")
PLACES = list(itertools.product(range(0, 96, 32), repeat=2))


def row(chance: random.Random) -> dict:
    """One to four circles, and up to two squares that don't count."""
    circles, squares = chance.randint(1, 4), chance.randint(0, 2)
    image = Image.new("RGB", (96, 96), "white")
    pen = ImageDraw.Draw(image)
    for number, (x, y) in enumerate(chance.sample(PLACES, circles + squares)):
        (pen.ellipse if number < circles else pen.rectangle)((x + 4, y + 4, x + 27, y + 27), chance.choice(COLOURS))
    contents = io.BytesIO()
    image.save(contents, "PNG", compress_level=0)  # Parquet compresses them better, all together.
    picture = {"bytes": contents.getvalue(), "path": None}
    return {"image": picture, "question": "How many circles are there? Answer with a digit.", "answer": str(circles)}


if __name__ == "__main__":
    chance = random.Random(0)
    table = pyarrow.Table.from_pylist([row(chance) for _ in range(300)])
    pyarrow.parquet.write_table(table, sys.argv[1], compression="zstd", compression_level=19, write_statistics=False)
