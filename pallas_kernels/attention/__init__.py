"""Attention over a selection: of a latent cache's slots, or of blocks of keys and values."""
