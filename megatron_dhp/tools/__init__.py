"""What the commands that do not train are made of."""
