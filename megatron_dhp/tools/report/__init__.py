"""Pictures and summaries of plans and step logs."""
