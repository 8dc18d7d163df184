"""Every architecture of Transformers, timm and torchvision, through Offramp and the stock exporter.

The lists are the libraries' own, and no code here or in the product knows a single architecture.
"""
