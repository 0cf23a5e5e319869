"""Reading and writing SQL text. No I/O."""
