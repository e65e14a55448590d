"""Trains runs in a process with several devices. The argument is JSON: [[CONFIG, WORKDIR, PATH=VALUE...], ...]."""

import json
import sys

import jax

from tests.toy import train_config

for name, workdir, *overrides in json.loads(sys.argv[1]):
    _, state = train_config(name, workdir, *overrides)
    leaves = jax.tree.leaves(state)
    share = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves) / sum(leaf.nbytes for leaf in leaves)
    with open(f"{workdir}/share", "w") as file:
        file.write(str(share))
