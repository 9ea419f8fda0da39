"""Servers, models and assertions that the tests and the benchmarks share."""
