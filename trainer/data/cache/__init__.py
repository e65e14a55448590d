"""Keeps tokenized examples on disk, so that runs share them."""
