"""FP8 keys with a float32 scale, in pages or in a plain array, and plain BF16 keys."""
