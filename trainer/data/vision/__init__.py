"""Sequences that mix text tokens and discrete image tokens."""
