"""A differential fuzzer of whole programs. In `tests/`, run `python -m fuzz --help`."""
