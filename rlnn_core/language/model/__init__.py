"""Loading a language model, running it over completions, and training it."""
