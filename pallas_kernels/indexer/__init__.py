"""The dense, source and consumer indexer layers: FP4 scoring followed by exact selection."""
