"""The packed token batch that pipelines make and that models and losses read."""
