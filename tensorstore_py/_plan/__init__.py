"""Decides how to tile, and what to fetch. Nothing here does I/O."""
