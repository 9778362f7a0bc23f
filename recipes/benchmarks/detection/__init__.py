"""Train runs that fail and runs that do not, and score the detector on their traces."""
