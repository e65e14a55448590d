"""Draws the built-in sample: python experiments/vlm/draw_questions.py configs/samples/shape_questions.parquet"""

import io
import itertools
import random
import sys
from collections.abc import Iterator

import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "purple")
SHAPES = ("square", "circle", "triangle")


def draw(colour: str, shape: str, place: random.Random) -> dict:
    image = Image.new("RGB", (96, 96), "white")
    pen, x, y = ImageDraw.Draw(image), place.randrange(4, 40), place.randrange(4, 40)
    if shape == "triangle":
        pen.polygon([(x, y + 52), (x + 26, y), (x + 52, y + 52)], colour)
    else:
        (pen.rectangle if shape == "square" else pen.ellipse)((x, y, x + 52, y + 52), colour)
    contents = io.BytesIO()
    image.save(contents, "PNG", compress_level=0)  # Parquet compresses them better, all together.
    return {"bytes": contents.getvalue(), "path": None}


def row(images: list[dict], prompt: str, right: str, wrong: str) -> dict:
    return {"images": images, "prompt": prompt, "completion": right, "chosen": right, "rejected": wrong}


def rows(chance: random.Random) -> Iterator[dict]:
    for colour, shape in itertools.product(COLOURS, SHAPES):
        other_colour = chance.choice([other for other in COLOURS if other != colour])
        other_shape = chance.choice([other for other in SHAPES if other != shape])
        it = f"A {colour} {shape}."
        first, second, third = (draw(colour, shape, chance) for _ in range(3))
        yield row([first], "What colour is the shape?", f"It is {colour}.", f"It is {other_colour}.")
        yield row([second], "What do you see?", it, f"A {colour} {other_shape}.")
        pair = [draw(other_colour, other_shape, chance), third]
        yield row(pair, "What is in the second picture?", it, f"A {other_colour} {other_shape}.")
    for shape, right, wrong in [("square", "four", "three"), ("triangle", "three", "five"), ("circle", "no", "two")]:
        yield row([], f"How many corners does a {shape} have?", f"It has {right} corners.", f"It has {wrong} corners.")


if __name__ == "__main__":
    table = pyarrow.Table.from_pylist(list(rows(random.Random(0))))
    pyarrow.parquet.write_table(table, sys.argv[1], compression="zstd", compression_level=19, write_statistics=False)
