"""`python -m pallas_kernels check`: every op's kernels against its reference, on the user's own GPU."""
