"""The `csvpt` command."""
