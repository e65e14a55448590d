from trainer import config
from trainer.config import listing, synonyms


def test_every_name_leads_to_a_field_that_a_shipped_config_has():
    configs = [listing.values_by_path(config.load(name)) for name in ("dpo", "grpo", "distill")]
    for names, places in synonyms._RENAMED.items():
        assert any(listing.matching(values, places.split()[0]) for values in configs), names
