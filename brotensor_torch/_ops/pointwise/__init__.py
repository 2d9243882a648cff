"""Activations, arithmetic and elementwise functions."""
