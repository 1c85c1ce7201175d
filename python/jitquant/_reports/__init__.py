"""Reports and recipes, for people and as JSON."""
