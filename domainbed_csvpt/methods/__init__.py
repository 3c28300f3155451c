"""One file a method, and the registry that finds them by the names that users type."""
