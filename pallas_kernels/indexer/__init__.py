"""The dense, source and consumer indexer layers: scoring followed by exact selection. Start reading at `layer`."""
