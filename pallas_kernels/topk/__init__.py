"""Exact top-k of each row. The indexers select with the same code; start reading at `select`."""
