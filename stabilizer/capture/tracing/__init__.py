"""Where a tensor came from: its projection, its head axis, the steps that built scores, and chosen masks."""
