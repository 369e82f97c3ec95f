"""Llama-family models: finding a checkpoint, checking it, loading it and running it."""
