"""Counts the tokens computed for agents' chats, beside those of the ideal tree. It runs no model.

Usage: long_chats.py CHATS.jsonl.gz TOKENIZER TEMPLATE.jinja
"""

import dataclasses
import sys

import trainer
from trainer.data.sharing import Sharing

UPDATES = 10


def distinct_tokens(examples):
    """The nodes of the prefix tree of all sequences, whichever tokens are targets."""
    nodes = {}
    for example in examples:
        for piece in example.pieces():
            node = 0
            for token in piece.tokens["input_ids"].tolist():
                node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)


def main(path, tokenizer, template):
    pipeline = trainer.data.SFT(path=path, tokenizer=tokenizer, chat_template=template, batch_size=8, max_length=16_384)
    dataset = dataclasses.replace(pipeline.dataset, sharing=Sharing(obstacle=None))
    updates = list(dataset.updates()[:UPDATES])
    ideal = sum(distinct_tokens(dataset.examples[number] for number in numbers) for numbers in updates)
    batches = list(map(dataset.collator(1), updates))
    widths = [stack.arrays["labels"].shape[-1] for stack in batches[0].arrays.stacks]
    print(f"\ntau, SFT: {UPDATES} updates of 8 chats, whose ideal trees have {ideal:,} tokens. Rows have {widths}.")
    for name, measure in {"one by one": "tokens", "computed": "computed_tokens", "with padding": "positions"}.items():
        tokens = sum(getattr(batch, measure) for batch in batches)
        print(f"{name}: {tokens:,} tokens, {tokens / ideal:.2f} times the ideal")


if __name__ == "__main__":
    main(*sys.argv[1:])
