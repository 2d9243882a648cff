"""`python -m benchmarks`: the op table's benchmarks and a whole model, each beside its peers."""
