"""Training on clients that keep their images: DiPrompT, its baselines, and visual prompts."""
