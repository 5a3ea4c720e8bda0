"""An iterable dataset, of which each rank and worker reads its own part."""
