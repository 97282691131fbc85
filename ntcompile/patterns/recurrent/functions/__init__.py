"""Recognise a Python function that computes a recurrence over all tokens, whatever its algorithm.

Dynamo would unroll the function's loop, and so make a graph for each length. Instead its call
becomes one op, if four things hold:

1. `purity`: it reads nothing but its arguments and constants, which we guard.
2. `audit`: run on symbolic sizes, it applies only analytic operators to its data, and treats all
   lengths alike but for their remainder in a chunk.
3. `candidates`: on random numbers in float64, it agrees with one reading of its arguments.
4. `proof`: it does so at lengths around its chunk's. Analytic functions that agree at a random
   point are the same function, so this holds for all values.
"""
