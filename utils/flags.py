"""A script's `Args` as a command line: ranges, numbers as people type them, and `--help` in groups."""

import inspect
import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, make_dataclass
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

import numpy as np
import tyro

from . import InputError


@dataclass(frozen=True)
class Range:
    words: str
    low: float
    high: float

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high


TINY, HUGE = sys.float_info.min, sys.float_info.max
Count = Annotated[int, Range("from 1 to 2**63", 1, 2**63 - 1)]
Whole = Annotated[int, Range("from 0 to 2**63", 0, 2**63 - 1)]
Few = Annotated[int, Range("from 1 to 1,024", 1, 1024)]  # for the sizes of tensors and the lengths of loops
BatchSize = Annotated[int, Range("from 1 to 16,384", 1, 16_384)]
Budget = Annotated[int, Range("from 1 to 10,000,000", 1, 10**7)]  # of parameters
Threads = Annotated[int, Range("from 0 to 1,024", 0, 1024)]
Games = Annotated[int, Range("from 0 to 10,000", 0, 10_000)]
Pixels = Annotated[int, Range("from 0 to 42", 0, 42)]
Positive = Annotated[float, Range("above 0", TINY, HUGE)]
NonNegative = Annotated[float, Range("0 or more", 0, HUGE)]
Fraction = Annotated[float, Range("from 0 to 1", 0, 1)]
Share = Annotated[float, Range("above 0 and at most 1", TINY, 1)]

SWITCH_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
CLEANRL_ONLY = {
    "save_model": "a model is always saved and evaluated",
    "torch_deterministic": "runs on a CPU always repeat exactly",
    "upload_model": "models are not uploaded",
    "hf_entity": "models are not uploaded",
}


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def named_in(words: Sequence[str]) -> set[str]:
    """The fields that a command line sets, however it spells them."""
    names = {word[2:].split("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    return names | {name.removeprefix("no_") for name in names}


def whole_number(text: str) -> int:
    """500000, 500_000, 500,000, 5e5, 500k or 0.5M."""
    digits = text.strip().replace(",", "") if re.fullmatch(r"\s*[1-9]\d{0,2}(,\d{3})+\s*", text) else text.strip()
    for suffix, exponent in ("k", "e3"), ("m", "e6"):
        if digits.lower().endswith(suffix):
            digits = digits[:-1] + exponent
    with suppress(InvalidOperation):
        number = Decimal(digits)
        if number.is_finite() and number.adjusted() < 30 and number == int(number):
            return int(number)
    raise ValueError(f"{text!r} is not a whole number, such as 500000, 5e5 or 500k")


NUMBERS = tyro.constructors.ConstructorRegistry()


@NUMBERS.primitive_rule
def _read_int(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec[int] | None:
    if info.type is not int:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: whole_number(words[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )


def parse[T](kind: type[T], words: Sequence[str], program: str, default: T | None = None) -> T:
    """`Args` from a command line, over the values of `default`."""
    known = {entry.name: entry for entry in fields(kind)}  # type: ignore[arg-type]
    for name in sorted(named_in(words) & CLEANRL_ONLY.keys() - known.keys()):
        raise InputError(f"leave out CleanRL's {spelled(name)}: {CLEANRL_ONLY[name]}")
    if {"-h", "--help"} & set(words):
        tyro.cli(in_groups(kind), args=["--help"], prog=program)
    switches = {name for name, entry in known.items() if isinstance(entry.default, bool)}
    start = kind() if default is None else default
    args = tyro.cli(kind, args=with_plain_switches(words, switches), default=start, prog=program, registry=NUMBERS)
    check_ranges(args)
    return args


def with_plain_switches(words: Sequence[str], switches: set[str]) -> list[str]:
    """`--cuda False`, as older CleanRL takes it, becomes `--no-cuda`."""
    rewritten, left = [], list(words)
    while left:
        word = left.pop(0)
        flag, equals, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if flag.startswith("--") and name in switches and (equals or (left and not left[0].startswith("-"))):
            value = value if equals else left.pop(0)
            if value.lower() not in SWITCH_VALUES:
                raise InputError(f"{flag} takes true or false, not {value!r}")
            word = spelled(name if SWITCH_VALUES[value.lower()] else f"no_{name}")
        rewritten.append(word)
    return rewritten


def check_ranges(args: Any) -> None:
    for entry in fields(args):
        value = getattr(args, entry.name)
        for allowed in ranges_in(entry.type):
            for number in value if isinstance(value, tuple | list) else [value]:
                if number is not None and number not in allowed:
                    raise InputError(f"{spelled(entry.name)} must be {allowed.words}, not {number}")


def ranges_in(kind: Any) -> list[Range]:
    """Those of `Count`, of `Count | None` or of `tuple[Count, ...]`."""
    own = [note for note in getattr(kind, "__metadata__", ()) if isinstance(note, Range)]
    return own or [allowed for part in getattr(kind, "__args__", ()) for allowed in ranges_in(part)]


def as_stored(args: Any) -> dict[str, Any]:
    """The values as JSON gives them back, so that they compare with a run's."""
    stored = {}
    for entry in fields(args):
        try:
            stored[entry.name] = json.loads(json.dumps(getattr(args, entry.name), default=plain))
        except TypeError:
            raise InputError(f"a run cannot remember {spelled(entry.name)}: use numbers, text or tuples") from None
    return stored


def plain(value: Any) -> Any:
    """A NumPy number or a path, as JSON can hold it."""
    return value.item() if isinstance(value, np.generic) else os.fspath(value)


def in_groups(kind: Any) -> type:
    """A twin of `Args` for `--help`, with a group for each comment of the form `# ---- Title`."""
    title, places = "run", dict[str, tuple[str, str]]()
    source = "".join(inspect.getsource(parent) for parent in kind.__mro__[-2::-1])
    for heading, name, comment, docstring in re.findall(
        r'(?m)^ *# ---- (?:The )?(\w+)|^ +(\w+):.*?(?:  # (.*))?$(?:\n +"""(.*)""")?', source
    ):
        title = heading.lower() or title
        places.setdefault(name, (title, comment or docstring))
    groups: dict[str, list[Any]] = {}
    for entry in fields(kind):
        title, about = places.get(entry.name, (title, ""))
        default = entry.default_factory() if entry.default_factory is not MISSING else entry.default
        described = Annotated[entry.type, tyro.conf.arg(help=about)]  # type: ignore[name-defined]
        groups.setdefault(title, []).append((entry.name, described, field(default_factory=lambda d=default: d)))  # type: ignore[misc]
    twin = make_dataclass("Args", [(title, make_dataclass(title, own)) for title, own in groups.items()])
    twin.__doc__ = kind.__doc__
    return tyro.conf.OmitArgPrefixes[twin]  # type: ignore[misc,valid-type]
