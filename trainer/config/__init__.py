"""Configs: constructor calls that are recorded, changed from the command line, checked, and only then made.

**Checks.** An int fits `float`, a bool fits neither, and lists and tuples fit each other. A node of a class must be of
a subclass of the annotated class. What can't be known without building is accepted: a function's result, an attribute
of a built object, and any value for an annotation that can't be evaluated. A constructor's `ValueError`, `TypeError` or
`FileNotFoundError` is reported with the path of its node.

**References.** A reference to a plain value builds nothing, and one to an unset field gives the constructor's default.
If the field is `None` and its class has a static or class method `derive_<field>`, the reference gives that method's
result for the built fields that it names.

**Calls in flags** are parsed and never evaluated. Their arguments may be literals, other calls, dotted names, `cfg.ref`
paths, and arithmetic except `**`. In a field that takes only text, a value that looks like a call stays text. An entry
of `schedules` that the flags leave unused is dropped, and overriding it as well is an error.
"""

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
