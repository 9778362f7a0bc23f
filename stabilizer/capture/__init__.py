"""A running model to its attention calls. One file per kind of attention; ``session`` joins them."""
