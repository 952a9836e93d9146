from kvatlas_core.fleet.miss import Cause, Miss, corrected


def test_what_the_engine_found_after_all_is_no_miss():
    assert corrected(Miss(Cause.EVICTED, 96), 0, 0, 96) is None
    assert corrected(Miss(Cause.EVICTED, 500), 0, 0, 96) == Miss(Cause.EVICTED, 404)
