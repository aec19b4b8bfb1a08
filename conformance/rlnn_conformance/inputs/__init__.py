"""Drawing the inputs that a check is given."""
