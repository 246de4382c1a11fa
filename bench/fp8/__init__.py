"""The indexer over FP8 and BF16 keys."""
