"""Our InsertQuantDeQuant between torch's prepare and finalize steps, with torch's pass as the oracle."""
