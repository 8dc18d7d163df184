from torch import nn


def unet(depth=1):
    return nn.Linear(8, 2)
