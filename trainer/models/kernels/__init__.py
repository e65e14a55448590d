"""The ways of computing attention and the grouped product, of which each device has its best.

An attention module has two functions. `prepare(mask, window)` gives whatever arrays it needs of the mask, once for all
layers. `attend(query, key, value, prepared, sinks, cap)` takes scaled queries [R, Q, H, D], keys and values
[R, S, K, D], and optionally float32 sinks [H] and a soft cap for the scores. Its result at padding is finite and means
nothing.
"""
