"""The sampler. It asks of a model only what `slots.CausalModel` lists, and knows nothing of data or training."""
