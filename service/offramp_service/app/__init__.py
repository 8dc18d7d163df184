"""`offramp serve` and `offramp worker`: puts the other packages together in a process."""
