"""What a booster minimises. Each loss is one file here, which `registry.py` finds by itself."""
