"""Plans and runs the steps of one model, whatever the host."""
