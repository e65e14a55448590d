"""The trainer, its step and its loop. Nothing here knows of tokens, preferences or Hugging Face."""
