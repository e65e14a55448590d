"""What a case is, and the settings that most cases share."""

import dataclasses

VOCAB = 50
SIZE = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZE |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
LLAMA = SIZE | {"model_type": "llama", "intermediate_size": 48, "num_key_value_heads": 2}
STRETCHED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
CHECKS = ("scores", "logits", "sampling", "lora", "mesh", "rewards")


@dataclasses.dataclass(frozen=True)
class Case:
    """A tiny model, with every setting that changes the arithmetic moved off its default.

    Attributes:
        config: The contents of `config.json`. The checks use sequences of up to 70 tokens, with ids below `VOCAB`.
        in_ci: Which of `CHECKS` run in CI. The others are marked as slow.
        auto: The transformers class that builds and loads the model.
        mesh: The sizes of the axes for eight devices. `dp` takes those that are left.
        harmless: Patterns for the family's settings that we neither read nor refuse, since they change no result.
        shifts: Numbers to add to the random weights with these names, where transformers' start would hide mistakes.
    """

    config: dict
    in_ci: tuple[str, ...] = ("scores",)
    auto: str = "AutoModelForCausalLM"
    mesh: dict = dataclasses.field(default_factory=lambda: {"fsdp": 2, "tp": 2, "sp": 2})
    harmless: tuple[str, ...] = ()
    shifts: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        assert set(self.in_ci) <= set(CHECKS), self.in_ci
