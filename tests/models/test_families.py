"""What must hold for every decoder family, and needs no torch to check."""

from tests.families import CASES
from trainer.models.decoder.families import FAMILIES


def test_every_family_is_compared_with_transformers_in_ci():
    compared = {case.config["model_type"] for case in CASES.values() if "scores" in case.in_ci}
    assert not FAMILIES.keys() - compared, "Add a case to tests/families/."
