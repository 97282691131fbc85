"""All that knows transformers: its models, its settings and its caches."""
