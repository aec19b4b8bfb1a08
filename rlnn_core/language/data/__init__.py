"""From data files to the prompts of each update."""
