"""What `simulate` works from: sample sizes, a model and a cluster that exists only on paper."""
