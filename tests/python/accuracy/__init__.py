"""Judging a result, repairing it, and searching for one that meets the target."""
