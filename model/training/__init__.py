"""Training a segmentation network from stores into a run directory."""
