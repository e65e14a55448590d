"""Configs: constructor calls that are recorded, changed from the command line, checked, and only then made."""

from trainer.config.building import build, check
from trainer.config.listing import describe, flatten, user_modules
from trainer.config.loading import load
from trainer.config.nodes import Node
from trainer.config.overrides import override
from trainer.config.recording import imports
from trainer.config.serializing import from_json, to_json
from trainer.core.from_root import from_root
from trainer.core.marks import Location, MayChange

__all__ = [
    "Location",
    "MayChange",
    "Node",
    "build",
    "check",
    "describe",
    "flatten",
    "from_json",
    "from_root",
    "imports",
    "load",
    "override",
    "to_json",
    "user_modules",
]
