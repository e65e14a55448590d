"""Compiles a step for devices that this machine doesn't have, analyses the program, and finds changes that fit."""
