"""The model that every method trains: a backbone, prompts and a head."""
