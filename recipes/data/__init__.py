"""Training data, held as tensors and drawn in random batches."""
