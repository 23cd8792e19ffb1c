"""From a model's config.json to the caches that vLLM keeps for it."""
