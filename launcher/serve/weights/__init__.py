"""Quantised weights and LoRA adapters. Every format becomes MLX's, which both engines load."""
