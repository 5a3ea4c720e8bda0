"""A dataset that is read by index."""
