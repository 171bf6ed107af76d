"""Growing and pruning trees, level by level and with static shapes."""
