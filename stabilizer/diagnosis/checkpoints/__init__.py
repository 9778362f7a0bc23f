"""What ``stabilizer inspect`` does: load Hugging Face checkpoints, and measure and show every head."""
