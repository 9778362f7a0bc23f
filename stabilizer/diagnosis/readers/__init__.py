"""One reader for each format of log: TensorBoard event files, CSV and JSON."""
