"""The benchmarks of the FP4 writer."""
