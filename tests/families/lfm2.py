from tests.families.base import LLAMA, Case

LFM2 = LLAMA | {
    "model_type": "lfm2",
    "num_hidden_layers": 4,
    "full_attn_idxs": [2],
    "conv_bias": True,
    "norm_eps": 1e-3,
    "block_multiple_of": 16,
    "block_ffn_dim_multiplier": 1.2,
    "tie_word_embeddings": False,
}

# The config class turns the indices into `layer_types`.
CASES = {"lfm2": Case(LFM2, harmless=("full_attn_idxs",))}
