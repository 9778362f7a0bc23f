"""The HTML page that ``stabilizer report`` writes, with its figures."""
