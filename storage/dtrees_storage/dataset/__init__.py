"""Hash-sharded datasets of Zarr column blocks. storage/README.md describes the format."""
