"""The formats that convert no graph: weights, which another program's own code runs."""
