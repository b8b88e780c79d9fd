"""Numbers on the command line, in each country's spelling."""

import random
from argparse import ArgumentTypeError

import pytest

from vlkernels.cli.values import count, gibibytes, rate, share

tokens = count(1, 2**24)


@pytest.mark.parametrize(
    ("group", "point"), [(",", "."), (".", ","), (" ", ","), ("\u202f", ","), ("'", "."), ("_", ".")]
)
def test_a_random_number_is_read_as_meant_or_refused_as_ambiguous(group, point):
    rng, read = random.Random(group), 0
    for _ in range(200):
        places = rng.choice([0, 1, 2, 4])
        value = round(10 ** rng.uniform(0, 5.9), places)
        text = f"{value:{rng.choice([',', ''])}.{places}f}".translate({ord(","): group, ord("."): point})
        if group in ",." and not places and group in text:  # 1,234 and 1.234, which other tests cover
            continue
        assert rate(text) == value, text
        read += 1
    assert read > 150


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (gibibytes, "79,6GB", 79.6),
        (gibibytes, " 79,6\u00a0GiB ", 79.6),
        (gibibytes, "81,920 MiB", 80),
        (gibibytes, "79.625", 79.625),
        (share, "0,125", 0.125),
        (share, "12,5 %", 0.125),
        (tokens, "1,5k", 1536),
        (tokens, "501,760", 501_760),
        (tokens, "1.048.576", 2**20),
        (tokens, "5e4", 50_000),
        (tokens, "\uff11\uff16", 16),
    ],
)
def test_spellings(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (gibibytes, "79,600GB", "79600 or 79.600"),
        (gibibytes, "81.920MiB", "81920 or a fraction"),
        (rate, "1,979", "1979 or 1.979"),
        (tokens, "32.000", "32000 or a fraction"),
        (tokens, "1,2", "whole number"),
        (tokens, "2,4,8", "whole number"),
        (tokens, "8 16", "whole number"),
    ],
)
def test_two_readings_are_refused(parse, text, message):
    with pytest.raises(ArgumentTypeError, match=message):
        parse(text)
