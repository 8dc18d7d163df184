"""The three ways to turn Python into a graph: torch.export, a trace, and TorchScript's compiler."""
