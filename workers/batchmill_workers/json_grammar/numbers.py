"""The rules for JSON numbers between two bounds."""

import json
import math
from fractions import Fraction

from msgspec import Struct

from batchmill_workers.json_grammar.rules import (
    EMPTY,
    Expression,
    Rules,
    either,
    literal,
    repeated,
    series,
)

MAX_DIGITS = 20  # on each side of a bound's point; a bound with more is rounded outwards
MAX_MULTIPLES = 1000  # that are listed one by one
MAX_DIVISOR = 100  # for which an integer's remainder is followed

_DIGIT = "[0-9]"
_MANTISSA = '[1-9] ("." [0-9]+)?'
_LARGEST = 10**MAX_DIGITS
# Programs write an exponent outside these powers of ten.
_LEAST_PLAIN, _MOST_PLAIN = -4, 15


class Bound(Struct, frozen=True):
    value: Fraction
    excluded: bool = False

    def __neg__(self) -> "Bound":
        return Bound(-self.value, self.excluded)


def spellings_of(value: object) -> list[str]:
    """How a plain value may be written. A whole number is the same with or without a point."""
    text = json.dumps(value, ensure_ascii=False)
    return [text, str(int(value))] if isinstance(value, float) and value.is_integer() else [text]


def number_rule(
    rules: Rules, whole: bool, low: Bound | None, high: Bound | None, step: Fraction | None
) -> Expression:
    if step and low and high and high.value - low.value <= MAX_MULTIPLES * step:
        values = (step * n for n in range(_above(low, step), 1 - _above(-high, step)))
        if whole:
            return either(literal(str(value)) for value in values if value.denominator == 1)
        return either(literal(text) for value in values for text in spellings_of(float(value)))
    divisor = step.numerator if step and whole else 1

    def magnitudes(least: Bound | None, most: Bound | None, with_zero: bool) -> Expression:
        if least is None or least.value < 0 or (least.value == 0 and not with_zero):
            least = Bound(Fraction(0), excluded=not with_zero)
        if not whole:
            return _decimals(least, most)
        first, last = _above(least, 1), None if most is None else -_above(-most, 1)
        if last is None and first <= 1 and 1 < divisor <= MAX_DIVISOR:
            return either([None if first else '"0"', _multiples(rules, divisor)])
        return _integers(first, last)

    # A fraction can be -0.0, which is not below 0.
    with_zero = not whole and (low is None or low.value < 0)
    negative = magnitudes(high and -high, low and -low, with_zero)
    return either([magnitudes(low, high, with_zero=True), series('"-"', negative)])


def _above(bound: Bound, step: Fraction | int) -> int:
    """The least number of steps that is within a lower bound."""
    return math.floor(bound.value / step) + 1 if bound.excluded else math.ceil(bound.value / step)


def _multiples(rules: Rules, divisor: int) -> Expression:
    def build() -> Expression:
        names = [rules.reserve() for _ in range(divisor)]  # one for each remainder so far
        for left, name in enumerate(names):
            nexts = (f'"{digit}" {names[(left * 10 + digit) % divisor]}' for digit in range(10))
            rules.define(name, " | ".join([*[EMPTY] * (left == 0), *nexts]))
        return either(f'"{digit}" {names[digit % divisor]}' for digit in range(1, 10))

    return rules.named(("multiples", divisor), build)


def _integers(first: int, last: int | None) -> Expression:
    """From `first`, which is not negative."""
    if last is not None and last < first:
        return None
    low = str(min(first, _LARGEST))
    if last is None or last > _LARGEST:
        longer = series("[1-9]", repeated(_DIGIT, len(low), None))
        return either([_between(low, "9" * len(low)), longer])
    if len(high := str(last)) == len(low):
        return _between(low, high)
    middle = series("[1-9]", repeated(_DIGIT, len(low), len(high) - 2))
    ends = [_between(low, "9" * len(low)), _between("1".ljust(len(high), "0"), high)]
    return either([*ends, middle])


def _between(low: str, high: str) -> Expression:
    """The two have the same number of digits."""
    first, last, size = int(low[0]), int(high[0]), len(low) - 1
    zeros, nines = "0" * size, "9" * size
    if (low[1:], high[1:]) == (zeros, nines):
        return series(f"[{first}-{last}]", repeated(_DIGIT, size, size) if size else "")
    if first == last:
        return series(f'"{first}"', _between(low[1:], high[1:]))
    inner = _between(f"{first + 1}{zeros}", f"{last - 1}{nines}") if last - first > 1 else None
    return either([_between(low, low[0] + nines), inner, _between(high[0] + zeros, high)])


def _decimals(least: Bound, most: Bound | None) -> Expression:
    """From `least`, which is not negative."""
    if most and (most.value, not most.excluded) <= (least.value, least.excluded):
        return None
    scientific = _scientific(least.value, most.value if most else None)
    first, low = _parts(least if least.value < _LARGEST else Bound(Fraction(_LARGEST)), -1)
    last, high = _parts(most, 1) if most and most.value < _LARGEST else (None, None)
    if first == last:
        return either([series(f'"{first}"', _fraction(low, high)), scientific])
    inner = _integers(first + 1, None if last is None else last - 1)
    return either(
        [
            series(f'"{first}"', _fraction(low, None)),
            series(inner, _fraction(None, None)),
            None if last is None else series(f'"{last}"', _fraction(None, high)),
            scientific,
        ]
    )


_Digits = tuple[str, bool] | None  # those after a bound's point, and whether it is excluded


def _parts(bound: Bound, outwards: int) -> tuple[int, _Digits]:
    scaled = bound.value * _LARGEST
    whole, rest = divmod(outwards * math.ceil(outwards * scaled), _LARGEST)
    return whole, (f"{rest:0{MAX_DIGITS}}".rstrip("0"), bound.excluded and scaled.denominator == 1)


def _fraction(low: _Digits, high: _Digits) -> Expression:
    """What follows a number's whole part."""
    return either([EMPTY if _may_end(low, high) else None, series('"."', _digits(low, high))])


def _may_end(low: _Digits, high: _Digits) -> bool:
    return low in (None, ("", False)) and high != ("", True)


def _digits(low: _Digits, high: _Digits) -> Expression:
    """At least one."""
    low = None if low == ("", False) else low
    if high and not high[0]:
        return '"0"+' if _may_end(low, high) else None
    if high is None and not (low and low[0]):
        return '"0"* [1-9] [0-9]*' if low else "[0-9]+"
    first, last = int(low[0][:1] or 0) if low else -1, int(high[0][0]) if high else 10
    options: list[Expression] = [f"[{first + 1}-{last - 1}] [0-9]*" if last - first > 1 else None]
    for digit in sorted({first, last} - {-1, 10}):
        rest = [
            (b[0][1:], b[1]) if b and at == digit else None
            for b, at in ((low, first), (high, last))
        ]
        options.append(
            series(f'"{digit}"', either([EMPTY if _may_end(*rest) else None, _digits(*rest)]))
        )
    return either(options)


def _scientific(least: Fraction, most: Fraction | None) -> Expression:
    """A power of ten that a bound cuts through is allowed only where programs would write it."""
    if most == 0:
        return None
    first = None if least == 0 else _power_of(least)
    last = None if most is None else _power_of(most)
    if (
        first is not None
        and _LEAST_PLAIN <= first <= _MOST_PLAIN
        and least != Fraction(10) ** first
    ):
        first += 1
    if last is not None and _LEAST_PLAIN <= last <= _MOST_PLAIN:
        last -= 1
    up = _integers(max(first or 0, 0), last)
    down = _integers(1 if last is None else max(-last, 1), None if first is None else -first)
    power = either([series('"+"? "0"?', up), series('"-" "0"?', down)])
    exponent = series("[eE]", power)
    if exponent and most is not None and most < 10:
        # A model that starts on 8, for a share, must not be forced on to 8e-2 and pass as right.
        exponent = f"({exponent})?"
    return series(_MANTISSA, exponent)


def _power_of(value: Fraction) -> int:
    power = len(str(value.numerator)) - len(str(value.denominator))
    return power - (Fraction(10) ** power > value)
