"""Trains on data while reading it, so that it need not fit in memory or even end."""
