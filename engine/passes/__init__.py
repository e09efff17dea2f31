"""Rewrites that hold for every input shape. Each derives a new graph and leaves its source alone."""
