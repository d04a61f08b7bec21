"""The ranks of a GGUF model's job. Each starts one of llama.cpp's programs, and keeps its end of the tunnel."""
