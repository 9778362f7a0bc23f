"""What a smaller KV cache, and fewer layers, cost a pretrained language model."""
