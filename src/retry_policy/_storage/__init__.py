"""How values are written down, and what a store must provide."""
