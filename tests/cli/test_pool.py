from tests.support.processes import run_kvatlas


def test_pool_shows_settings_as_they_were_typed_and_refuses_three_zones(processes):
    where = "--server", processes.server().address, "--model", "llama"
    done = run_kvatlas("pool", "set", *where, "--zone-latency", "east,west,north=3")
    assert (done.returncode, "is not of the form east,west=12" in done.stderr) == (1, True)
    run_kvatlas("pool", "set", *where, "--cpu-tokens-per-s", 1_234_567, "--zone-latency", "a,b=.5")
    shown = dict(map(str.split, run_kvatlas("pool", "show", *where).stdout.splitlines()))
    assert (shown["cpu-tokens-per-s"], shown["zone-latency"]) == ("1234567", "a,b=0.5")
    assert shown["max-share"] == "0.6"
