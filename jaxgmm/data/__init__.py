"""The callers' rows: read, checked, summarised, sampled and padded, on the host."""
