"""The `tspy` command. See docs/cli.md."""
