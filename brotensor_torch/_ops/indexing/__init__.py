"""Rows, copies and reductions."""
