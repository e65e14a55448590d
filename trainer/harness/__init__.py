"""Runs the tasks of lm-evaluation-harness on live weights. lm-eval makes the requests and the metrics."""
