"""From the user's table to numbers: schema, labels, ranks and bins."""
