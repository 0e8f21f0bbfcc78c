"""Read a MovieLens ratings file: `u.data`, `ratings.dat`, `ratings.csv` or `ml-100k.inter`."""

import contextlib
import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

EXPECTED = "expected user, item, rating and timestamp, separated by tabs, commas or '::'"
# What each column is called in a header, less case, punctuation, a type suffix and "id".
NAMES = {
    "user": {"user"},
    "item": {"item", "movie"},
    "rating": {"rating"},
    "time": {"timestamp", "time"},
}


class Rating(NamedTuple):
    user: int
    item: int
    stars: float
    time: float


class RatingsError(ValueError):
    """The file is not a MovieLens ratings file."""


def _header_columns(fields: list[str]) -> list[int] | None:
    """Where a header puts the four columns, or None if this line is not a header."""
    words = [re.sub(r":.*|[^a-z]", "", field.lower()).removesuffix("id") for field in fields]
    found = [[i for i, word in enumerate(words) if word in names] for names in NAMES.values()]
    if not any(found):
        return None
    for role, places in zip(NAMES, found, strict=True):
        if len(places) != 1:
            raise ValueError(f"the header has {len(places)} {role} columns")
    return [places[0] for places in found]


def _number(role: str, text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise ValueError(f"the {role} {text[:40]!r} is not a number")


def _rating(fields: list[str]) -> Rating:
    user, item, stars, time = map(_number, NAMES, fields)
    if not all(value.is_integer() and abs(value) < 2**53 for value in (user, item)):
        raise ValueError(f"{fields[0]} and {fields[1]} are not a user id and an item id")
    if not 0.5 <= stars <= 5:
        raise ValueError(f"{fields[2]} is not a rating of 0.5 to 5")
    return Rating(int(user), int(item), stars, time)


def read_ratings(path: Path) -> list[Rating]:
    """With a header, columns may come in any order and extra ones are ignored."""
    ratings: list[Rating] = []
    columns, count, number = None, 4, 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):  # noqa: B007
                (fields,) = csv.reader(
                    [re.sub(r"\t|::", ",", line.strip(" \n"))], skipinitialspace=True
                )
                if not any(fields):
                    continue
                if not ratings and not columns and (columns := _header_columns(fields)):
                    count = len(fields)
                    continue
                if len(fields) != count:
                    raise ValueError(
                        f"found {len(fields)} of {count} fields in {line.strip()[:60]!r}"
                    )
                ratings.append(_rating([fields[i] for i in columns or range(4)]))
    except OSError as error:
        raise RatingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RatingsError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise RatingsError(f"{path}, line {number}: {error}; {EXPECTED}") from None
    if not ratings:
        raise RatingsError(f"{path} holds no ratings; {EXPECTED}")
    return ratings
