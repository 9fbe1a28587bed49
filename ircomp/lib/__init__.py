"""Tensor operations built from core ops."""
