"""The benchmarks of scoring and the indexer layers."""
