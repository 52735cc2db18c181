"""What the tasks show in the Prefect UI. None of it can fail, or hold up, the work that it reports on."""
