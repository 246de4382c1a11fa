"""The benchmarks of the block indexer."""
