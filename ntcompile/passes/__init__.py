"""The pass manager, its registry, and the passes that fuse nothing."""
