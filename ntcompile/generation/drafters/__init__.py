"""The drafters of speculative decoding. Each is a `protocols.Drafter`."""
