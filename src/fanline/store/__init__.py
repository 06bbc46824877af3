"""One module for each table, with its SQL beside it. No other module writes that table."""
