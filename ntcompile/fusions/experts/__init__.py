"""The neighbours that a mixture of experts takes in."""
