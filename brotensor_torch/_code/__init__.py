"""Reads what other libraries' Python code computes, without running it. It knows nothing of our ops."""
