"""The inference server: one rank per pipeline stage, and an OpenAI-compatible API on rank 0. Shipped to the hosts."""
