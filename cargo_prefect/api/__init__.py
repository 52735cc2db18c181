"""The HTTP API of Cargo: transport, errors, and one module per resource."""
