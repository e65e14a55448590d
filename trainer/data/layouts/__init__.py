"""Arranges tokenized examples as the arrays of a batch."""
