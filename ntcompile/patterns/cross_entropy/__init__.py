"""A matmul followed by its cross-entropy, as Dynamo traces them."""
