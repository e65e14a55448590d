"""The pipeline of each task."""
