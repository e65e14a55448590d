"""Reads images, and turns them into tiles or codes."""
