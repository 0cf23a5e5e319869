"""The configured databases, their pools, and the budget that they share."""
