"""Tiny configs of the decoder families, in files that mirror `trainer/models/decoder/families/`.

Every file here that has `CASES` is found, and `tests/parity/test_families.py` compares each case with transformers.
"""

import importlib
import pkgutil

_MODULES = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
CASES = {name: case for module in _MODULES for name, case in getattr(module, "CASES", {}).items()}
