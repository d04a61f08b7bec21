"""The OpenAI-compatible HTTP API of rank 0."""
