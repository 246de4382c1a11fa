"""The benchmarks of top-k."""
