"""Several rows in one message, and the audit that decides whether an agent may be asked that way."""
