"""The training methods, one in each file, and the registry that finds them by name."""
