"""Episodes of several turns: tools, environments, and what the model is told of them."""
