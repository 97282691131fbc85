"""The KV cache: what each layer keeps, which pages hold it, and the memory itself."""
