"""What `simulate` and `report` work out and draw: lengths, models, peers, run logs and pictures."""
