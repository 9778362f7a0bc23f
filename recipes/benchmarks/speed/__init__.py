"""What monitoring and σReparam cost, beside the usual ways of doing the same."""
