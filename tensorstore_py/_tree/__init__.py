"""Turns objects into named tensors and plain values, and back."""
