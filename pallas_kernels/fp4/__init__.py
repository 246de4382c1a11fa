"""The paged FP4 key cache: its format, its writer and its scorer."""
