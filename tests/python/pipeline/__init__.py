"""The whole pipeline, through the public functions."""
