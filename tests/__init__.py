"""The tests mirror the package. Whatever runs any of them, pytest or a child process, starts here."""

import gc

# Tracing makes millions of objects that stay. At Python's own pace, searching them for cycles is a third of its time.
gc.set_threshold(200_000, 20, 20)
