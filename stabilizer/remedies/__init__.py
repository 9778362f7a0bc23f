"""What can be done about an alarm. Each remedy takes a model and optimizers, and knows no framework.

The monitor calls a remedy in the same way on every rank: ``start`` before the first step, ``after_sample``
with each sample's alarm, if there is one, and ``close`` at the end. A remedy may raise, and is still usable.
"""
