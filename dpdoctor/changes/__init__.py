"""The changes to a script's source that `plan` searches over. `catalog.py` lists them and stacks them."""
