"""Builds the kernel library. setup.py imports this package by path, so it must not import its parent."""
