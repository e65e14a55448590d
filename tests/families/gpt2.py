from tests.families.base import SIZE, Case

CASES = {
    "gpt2": Case(SIZE | {"model_type": "gpt2", "n_positions": 128}, in_ci=("scores", "sampling", "lora")),
}
