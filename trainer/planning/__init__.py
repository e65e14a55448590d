"""Compiles a step for devices that are not here, and reads what the compiler made of it."""
