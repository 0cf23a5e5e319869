"""Who may log in: where secrets come from, and asking PostgreSQL about them."""
