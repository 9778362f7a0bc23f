"""Tensors to tensors: pure functions, with no knowledge of models or training."""
