"""The HTTP API of rank 0, in the shapes of OpenAI and of Anthropic."""
