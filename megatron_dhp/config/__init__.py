"""Settings, and the rules that they must meet. No torch."""
