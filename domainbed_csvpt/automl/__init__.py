"""`csvpt auto`: trains the best model that the time allows, and measures it."""
