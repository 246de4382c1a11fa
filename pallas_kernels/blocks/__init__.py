"""The MiniMax-M3 block indexer: the best blocks of keys for each head, on one GPU or split across ranks."""
