"""Writes configs/samples/facts.jsonl: two facts, and a question whose answer is one of them."""

import json
import pathlib
import random

NAMES = "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Mary Noah Olivia Paul Rose Sam Tom Victor"
TOPICS = [
    ("{} lives in {}.", "Where does {} live?", "Paris Rome London Berlin Madrid Tokyo Boston Chicago Vienna Sydney"),
    ("{} has a {}.", "What pet does {} have?", "dog cat horse rabbit turtle goat pig duck frog snake"),
    ("{} is a {}.", "What is the job of {}?", "doctor teacher farmer nurse lawyer pilot chef painter writer driver"),
    ("{} plays {}.", "What does {} play?", "chess tennis golf soccer piano guitar violin hockey baseball cricket"),
]
COUNT = 200


def main():
    draw, rows = random.Random(0), {}
    while len(rows) < COUNT:
        fact, question, words = draw.choice(TOPICS)
        facts = list(zip(draw.sample(NAMES.split(), 2), draw.sample(words.split(), 2), strict=True))
        name, word = draw.choice(facts)
        text = " ".join([*(fact.format(*each) for each in facts), question.format(name)])
        prompt = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": text}]
        rows[text] = json.dumps({"prompt": prompt, "answer": fact.format(name, word)})
    file = pathlib.Path(__file__).parents[2] / "configs" / "samples" / "facts.jsonl"
    file.write_text("".join(f"{row}\n" for row in rows.values()))


if __name__ == "__main__":
    main()
