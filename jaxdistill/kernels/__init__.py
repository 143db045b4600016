"""Attention and matmul kernels for each platform."""
