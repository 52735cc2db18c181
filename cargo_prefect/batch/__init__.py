"""Running an agent over many records, paying for each once."""
