"""Context parallelism: the ranks that share a batch split each row's tokens."""
