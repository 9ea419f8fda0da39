"""Fuzzes our own parsers. docs/safety.md says how."""
