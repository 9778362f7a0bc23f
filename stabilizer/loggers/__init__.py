"""Statistics and events to scalars, pictures and words."""
