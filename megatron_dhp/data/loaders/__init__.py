"""Steps from any loader, whose samples have no known size until they are read."""
