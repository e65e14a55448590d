"""VQA-RAD's yes/no questions as pairs of the right answer and the other one."""

import json
import pathlib


def yes_no_pairs(path: str):
    file, other = pathlib.Path(path).resolve(), {"Yes": "No", "No": "Yes"}
    return [
        {
            "image": str(file.parent / "images" / row["image_name"]),
            "prompt": row["question"],
            "chosen": answer,
            "rejected": other[answer],
        }
        for row in json.loads(file.read_text())
        if (answer := str(row["answer"]).strip().capitalize()) in other
    ]
