"""What is done to a model, once, before anything is exported."""
