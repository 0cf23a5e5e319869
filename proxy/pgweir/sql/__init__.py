"""Lexing, analysing and quoting SQL text. No I/O."""
