from tests.families.base import SIZE, Case

# Another model's head, the precision of attention, and a token that the embedding doesn't treat specially.
_HARMLESS = ("summary_*", "reorder_and_upcast_attn", "pad_token_id")

CASES = {
    "gpt2": Case(
        SIZE | {"model_type": "gpt2", "n_positions": 128}, in_ci=("scores", "sampling", "lora"), harmless=_HARMLESS
    ),
}
