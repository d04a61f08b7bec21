"""Launching llama.cpp for a GGUF model."""
