"""A user's own run: the report from its event files, and the inspection of its checkpoints."""
