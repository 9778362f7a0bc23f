"""The measurements behind `stabilizer bench`."""
