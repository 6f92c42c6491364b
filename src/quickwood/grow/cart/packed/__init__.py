"""The grower of an ensemble's usual trees, with a split method for each size of node.

It fills the same nodes as the general grower in `cart/`, and shares its rules, category orders and
packing. `scratch.py` says which trees it takes.
"""
