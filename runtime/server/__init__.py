"""This package is the OpenAI-compatible HTTP server."""
