"""Where a model looks: attention rollout, and the share that its prompts take."""
