"""The kernels of convolutions and recurrences. `recurrence.py` chooses among the latter."""
