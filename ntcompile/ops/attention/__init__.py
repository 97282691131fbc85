"""The attention ops, and what hides a key from a query."""
