"""`dynamic_axes="auto"`: finds the axes on which a model takes other sizes, and names them."""
