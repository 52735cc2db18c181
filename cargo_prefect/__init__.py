"""Run Cargo's hosted AI agents from Prefect 3, and pay for each record once."""

__version__ = "0.1.0"
