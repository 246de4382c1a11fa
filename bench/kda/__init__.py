"""The benchmarks of KDA."""
