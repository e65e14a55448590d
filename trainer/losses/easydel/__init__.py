"""Losses as plain functions, with the names and argument order of EasyDeL's `loss_utils`."""
