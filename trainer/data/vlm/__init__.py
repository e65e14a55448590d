"""Images beside text, for vision-language models."""
