import random
import statistics

from dpdoctor.analysis.batch_search import BatchSearch, Fullness


def search(fullness, fits, cache=1.0):
    found, runs = BatchSearch(), 0
    while (batch := found.next_batch()) is not None:
        assert batch not in found.fitted and batch not in found.failed
        reserved = [min(share * cache, 1) for share in fullness(batch)]
        found.note(batch, Fullness(fullness(batch), reserved) if fits(batch) else None)
        runs += 1
        assert runs <= 16
    return found, runs


def test_the_limit_is_found_closely_in_about_five_runs():
    chance, counts = random.Random(0), []
    for _ in range(400):
        fixed, slope, cache = chance.uniform(0, 0.6), 10 ** chance.uniform(-4, -1), chance.uniform(1, 1.3)
        # The allocator can release none of its cache, all of it, or some.
        usable = chance.choice([1 / cache, 1, chance.uniform(1 / cache, 1)])
        # Sometimes the optimizer's step is the peak until the activations outgrow it.
        floor = fixed * chance.choice([1, 1, 1.2])

        def fullness(batch, fixed=fixed, slope=slope, floor=floor):
            return [max(floor, fixed + slope * batch), slope * batch / 4]

        limit = int((usable - fixed) / slope)
        found, runs = search(fullness, lambda batch, limit=limit: batch <= limit, cache)
        assert 0.95 * limit <= found.best <= limit
        counts.append(runs)
    assert statistics.median(counts) <= 5 and max(counts) <= 12


def test_when_only_one_sample_fits_or_none():
    assert search(lambda batch: [0.99], lambda batch: batch == 1)[0].best == 1
    found, runs = search(lambda batch: [2.0], lambda batch: False)
    assert (found.best, runs) == (None, 2)


def test_a_batch_that_changes_nothing_ends_the_search():
    found, runs = search(lambda batch: [0.3], lambda batch: True)
    assert found.unbounded and runs <= 5
