"""One cap on the server connections of many instances, which coordinate through PostgreSQL.

A slot is the right to one server connection. The home server is the one that the control connections go to.
"""
