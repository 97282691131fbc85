"""A matmul whose entries are counted."""
