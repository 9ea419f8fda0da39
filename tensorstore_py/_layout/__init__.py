"""The stored form, as docs/format.md specifies it. Nothing here does I/O."""
