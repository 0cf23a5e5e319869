"""The settings model and the places that settings come from."""
