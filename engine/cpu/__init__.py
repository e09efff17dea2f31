"""The CPU back end: lowers operators to native steps, lays out their memory and runs them."""
