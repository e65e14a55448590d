"""Compiles a step for devices that this machine doesn't have, and analyses the compiled program."""
