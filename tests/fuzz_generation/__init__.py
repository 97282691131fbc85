"""A differential fuzzer: sequences of requests to one model, beside `model.generate`."""
