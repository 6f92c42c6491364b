"""How much each column matters: by its splits, and by shuffling it."""
