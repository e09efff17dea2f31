"""Building, inspecting and saving graphs."""
