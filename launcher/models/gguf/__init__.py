"""GGUF models, which llama.cpp runs."""
