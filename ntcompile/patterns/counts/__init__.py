"""A product whose entries are counted."""
