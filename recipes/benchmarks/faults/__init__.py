"""``stabilizer bench detect --faults``: bad batches and other faults, injected into good runs."""
