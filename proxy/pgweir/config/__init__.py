"""The settings model, and its sources: YAML or ini files, environment variables and flags."""
