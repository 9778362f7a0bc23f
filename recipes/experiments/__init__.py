"""Experiments on the shared runner and model body."""
