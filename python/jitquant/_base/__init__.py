"""What every part needs: the extension, errors, and handling torch's modules."""
