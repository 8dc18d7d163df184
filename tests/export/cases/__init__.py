"""Small models, each written to show one fault that people meet when they export from PyTorch."""

from tests.export.cases import control_flow, nesting, numerics, operators, state, training
from tests.export.cases.case import CASES

__all__ = ["CASES", "control_flow", "nesting", "numerics", "operators", "state", "training"]
