from flows.heartbeat import heartbeat

HOUR = 3600


def test_the_monitor_is_billed_until_it_is_stopped(cargo_emulator):
    assert heartbeat().started
    cargo_emulator.advance(HOUR)

    stopped = heartbeat("stop")
    paid = len(cargo_emulator.ledger())
    cargo_emulator.advance(HOUR)

    assert stopped.replies
    assert len(cargo_emulator.ledger()) == paid > 1
