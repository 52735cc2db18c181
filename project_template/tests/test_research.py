from pathlib import Path

from flows.research import research

ACCOUNTS = Path("flows/examples/accounts.csv")


def test_an_account_that_was_added_since_last_week_is_reported_as_new():
    weekly = research.with_options(retries=0)  # A failing test should not wait for the flow's retries.
    weekly(str(ACCOUNTS))
    with ACCOUNTS.open("a") as file:
        file.write("Fernhill Ceramics,fernhill.example\n")

    changes = weekly(str(ACCOUNTS))

    assert [row["key"] for row in changes if row["change"] == "new"] == ["fernhill.example"]
