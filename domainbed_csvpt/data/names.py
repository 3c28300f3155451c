"""Compares the names of classes, domains and groups, and recognises the names of splits."""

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
_SPLIT_WORDS = {
    "train": "train|training|trn",
    "valid": "val|valid|validation|validate|validating|dev",
    "test": "test|testing|tst|eval|evaluation|holdout",
}
# What pandas, R and spreadsheets write for an empty cell.
MISSING = {"", "nan", "NaN", "null", "NULL", "NA", "N/A", "n/a", "#N/A", "<NA>", "None", r"\N"}
_NO_LABEL = "(un ?|not )(labell?ed|sorted|classified|annotated)( images| data)?|no label|to label"
_SPLIT_SUFFIX = " ?(set|split|data|dataset|images?|imgs?)?"


def words_in(name: str) -> str:
    """Return a name's words in lower case: `seg_TrainSet2` gives "seg train set"."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def split_roles(names: Collection[str]) -> dict[str, str]:
    """Return "train", "valid" or "test" for each of the names that stands for a split.

    A word such as "train" makes a split only beside a split of another kind, since `train_station`
    may be a place. A name that is just `test` is always a split.
    """
    roles: dict[str, str] = {}
    for name in names:
        words = words_in(name).replace("trainval", "train")
        for role, pattern in _SPLIT_WORDS.items():
            if re.search(rf"\b({pattern}){_SPLIT_SUFFIX}\b", words):
                roles.setdefault(name, role)
    if len(set(roles.values())) > 1 and 2 * len(roles) >= len(names):
        return roles
    is_test = re.compile(rf"test(ing)?[_-]?{_SPLIT_SUFFIX}", re.IGNORECASE).fullmatch
    return {name: "test" for name in names if len(names) > 1 and is_test(name)}


def check_names(kind: str, by_domain: Sequence[Collection[str]]) -> None:
    """Refuse two names that may be one name, typed in two ways."""
    names = sorted(set().union(*by_domain))
    if broken := [name for name in names if re.search("[\ud800-\udfff]", name)]:
        raise InputError(f"the name {broken[0]!a} is not UTF-8 text: rename it")
    alike: dict[str, list[str]] = {}
    for name in names:
        others = alike.setdefault(_without_accents_and_spaces(name), [])
        for other in others:
            # Names that differ by an accent or a space are two words if one domain has both.
            side_by_side = any(name in own and other in own for own in by_domain)
            if _appearance(name) == _appearance(other) or not side_by_side:
                raise InputError(f"{kind} {other!a} and {name!a} look alike: give them one name")
        others.append(name)


def one_spelling(names: Collection[str]) -> dict[str, str]:
    """Map each name to the shortest of `names` that is the same text in another Unicode form."""
    chosen = {normalize("NFC", name): name for name in sorted(names, key=lambda n: (-len(n), n))}
    return {name: chosen[normalize("NFC", name)] for name in names}


def find_name(kind: str, name: str, names: Sequence[str]) -> int:
    """Return the name's index in `names`, however its accents are encoded."""
    composed = [normalize("NFC", candidate) for candidate in names]
    if normalize("NFC", name) not in composed:
        raise InputError(unknown(kind, name, names))
    return composed.index(normalize("NFC", name))


def match_classes(names: Sequence[str], known: Sequence[str]) -> tuple[list[str], list[int]]:
    """Return the names that a model lacks, and each name's number if those follow its own.

    A name that only looks like one of the model's is refused.
    """
    numbers = {normalize("NFC", name): i for i, name in enumerate(known)}
    new = [name for name in names if normalize("NFC", name) not in numbers]
    spellings = {_without_accents_and_spaces(name): name for name in known}
    for name in new:
        if own := spellings.get(_without_accents_and_spaces(name)):
            raise InputError(f"the model spells {name!r} as {own!r}: rename it")
        numbers[normalize("NFC", name)] = len(numbers)
    return new, [numbers[normalize("NFC", name)] for name in names]


def check_labelled(classes: Collection[str]) -> None:
    """Refuse a class whose name says that its images have no label."""
    for name in classes:
        if name in MISSING or re.fullmatch(_NO_LABEL, words_in(name)):
            raise InputError(
                f"{name!r} stands for images that have no label: take them out of the data or, "
                "if it is a real class, give it another name"
            )


def _appearance(name: str) -> str:
    """Return the name without the differences that a reader would overlook."""
    text = normalize("NFKD", normalize("NFKD", name).casefold()).translate(_SAME_SHAPE)
    text = re.sub(r"\x1b\[[\d;]*m|</?[a-z]+>|&nbsp;|\*\*", "", text)  # colours, HTML and Markdown
    if not text.isprintable():
        text = "".join(c for c in text if c.isspace() or category(c) not in ("Cc", "Cf"))
    text = re.sub(r"\A(-?\d+)\.0+\Z", r"\1", text)  # a table's 1.0 is its 1
    text = re.sub(r"_|(?<=[^\W\d])[-\u2010-\u2014](?=[^\W\d])", " ", text)
    return " ".join(text.split()).rstrip(".,;: ")


def _without_accents_and_spaces(name: str) -> str:
    return re.sub(r"[\u0300-\u036f ]", "", _appearance(name))
