"""Small programs that run in the job's own Python, and so may import torch."""
