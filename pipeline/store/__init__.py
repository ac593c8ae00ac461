"""The Zarr store: its manifest, its shards, and a reader that verifies the shards against the manifest."""
