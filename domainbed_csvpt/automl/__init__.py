"""From a folder to a model that says how well it will do at a new domain."""
