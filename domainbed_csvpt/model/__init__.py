"""Backbone + prompts + head: what is computed, whoever trains it."""
