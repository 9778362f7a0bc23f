"""What can be done about an alarm. Each `Remedy` takes a model and optimizers, and knows no framework."""
