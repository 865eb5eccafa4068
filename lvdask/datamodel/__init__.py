"""The particle and volume data models: coordinates, boxes, geometry and missing values."""
