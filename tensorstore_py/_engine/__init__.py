"""Runs plans: threads, requests in flight, the memory budget, and the commit."""
