"""Class and domain names that a person would take for the same."""

import re
from collections.abc import Collection, Sequence
from unicodedata import category, normalize

from ..config import unknown
from ..errors import InputError

# Cyrillic and Greek letters that are drawn as Latin ones, and typographic apostrophes.
_SAME_SHAPE = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0443\u0445\u0456\u0458\u0455\u03bf\u2018\u2019",
    "aeopcyxijso''",
)


def check_names(kind: str, groups: Sequence[Collection[str]]) -> None:
    """Refuse names that may be one name typed twice. `groups` are the names of each domain."""
    names = sorted(set().union(*groups))
    if broken := [name for name in names if any(category(c) == "Cs" for c in name)]:
        raise InputError(f"the name {broken[0]!a} is not UTF-8 text: rename it")
    alike: dict[str, list[str]] = {}
    for name in names:
        others = alike.setdefault(_skeleton(name), [])
        for other in others:
            # An accent or a space can make another word, and does where a domain has both.
            side_by_side = any(name in group and other in group for group in groups)
            if _look(name) == _look(other) or not side_by_side:
                raise InputError(f"{kind} {other!a} and {name!a} look alike: give them one name")
        others.append(name)


def one_spelling(names: Collection[str]) -> dict[str, str]:
    """Each name -> the one of `names` that stands for all its Unicode forms: the shortest."""
    chosen = {normalize("NFC", name): name for name in sorted(names, key=lambda n: (-len(n), n))}
    return {name: chosen[normalize("NFC", name)] for name in names}


def find_name(kind: str, name: str, names: Sequence[str]) -> int:
    """Its position. A keyboard and a file system may compose the same accent differently."""
    composed = [normalize("NFC", candidate) for candidate in names]
    if normalize("NFC", name) not in composed:
        raise InputError(unknown(kind, name, names))
    return composed.index(normalize("NFC", name))


def _look(name: str) -> str:
    text = normalize("NFKD", normalize("NFKD", name).casefold()).translate(_SAME_SHAPE)
    text = "".join(c for c in text if c.isspace() or category(c) not in ("Cc", "Cf"))  # unseen
    text = re.sub(r"_|(?<=[^\W\d])[-\u2010-\u2014](?=[^\W\d])", " ", text)
    return " ".join(text.split()).rstrip(".,;: ")


def _skeleton(name: str) -> str:
    return re.sub(r"[\u0300-\u036f ]", "", _look(name))
