"""Policy-gradient losses on sampled completions: GRPO, its variants, and RLOO."""
