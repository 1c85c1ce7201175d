"""What Python knows of each backend's kernels."""
