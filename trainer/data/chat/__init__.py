"""Turns text and chats into tokens."""
