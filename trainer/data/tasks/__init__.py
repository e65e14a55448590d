"""Labelled texts, tagged words and questions, for encoders with a task head."""
