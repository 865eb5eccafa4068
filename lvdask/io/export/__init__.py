"""Writers of external file formats."""
