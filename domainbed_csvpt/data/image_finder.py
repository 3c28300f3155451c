"""Finds the file that a CSV file's path stands for. It reads folders, not single files."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from ..errors import InputError
from .listing import EXTENSIONS, find_images

_UPLOAD_PREFIX = re.compile(
    r"(?<=/)[0-9a-f]{8}-(?=[^/]*$)"
)  # Label Studio adds it to a file's name


class ImageFinder:
    """Paths start from `images` if it is given, and else from the CSV file's own folder."""

    def __init__(self, beside: Path, images: Path | None) -> None:
        if images is not None and not images.is_dir():
            raise InputError(f"--images: there is no folder {images}")
        self.root, self._searches = str(images or beside), images is not None
        self._links: set[str] = set()
        self._folder, self._variants = cache(self._scan), cache(self._by_key)
        self._real_folder = cache(os.path.realpath)

    def find(self, name: str) -> list[str]:
        """Return the files that fit the name. Its suffix may be missing."""
        name = name.replace("\\", "/")
        folder, slash, file = name.rpartition("/")
        start, files = self._folder(folder + slash)
        if file in files:
            return [start + file]
        if found := self._variants(start).get(normalize("NFC", file)):
            return found
        if not self._searches:  # the file system may ignore case
            return [start + file] if os.path.isfile(start + file) else []
        plain = "/" + unquote(name.rpartition("?d=")[2])  # a URL, as Label Studio exports it
        names = "/" + name, plain, _UPLOAD_PREFIX.sub("", plain)
        return next(filter(None, map(self._search, names)), [])

    def real_path(self, path: str) -> tuple[str, str]:
        """Return the same folder and name for all the paths of one file."""
        path = os.path.realpath(path) if path in self._links else path
        folder, _, file = path.rpartition(os.sep)
        return self._real_folder(folder), file

    def _scan(self, folder: str) -> tuple[str, set[str]]:
        """Return a folder's path, which ends with a separator, and the names of its files."""
        whole = os.path.dirname(os.path.join(self.root, os.path.expanduser(folder), "file"))
        start = os.path.join(whole, "")
        return start, self._files(start)

    def _files(self, folder: str) -> set[str]:
        files = set()
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    self._links.add(entry.path)
                if not entry.is_dir(follow_symlinks=False):
                    files.add(entry.name)
        return files

    def _by_key(self, start: str) -> dict[str, list[str]]:
        """Map the name of each file in a folder, with and without its suffix, to the files."""
        paths = defaultdict(list)
        for folder in _spellings(os.path.dirname(start)):
            for file in sorted(self._files(os.path.join(folder, ""))):
                for key in _keys(file):
                    paths[key].append(os.path.join(folder, file))
        return paths

    def _search(self, name: str) -> list[str]:
        """Return the images whose path under the root ends with the name, or is its end."""
        name = normalize("NFC", name)
        return [
            path
            for key, path in self._images.get(name.rpartition("/")[2], [])
            if key.endswith(name) or name.endswith(key)
        ]

    @cached_property
    def _images(self) -> dict[str, list[tuple[str, str]]]:
        by_name = defaultdict(list)
        for path in find_images(Path(self.root)):
            for key in _keys("/" + path.removeprefix(self.root + os.sep).replace(os.sep, "/")):
                by_name[key.rpartition("/")[2]].append((key, path))
        return by_name


def _keys(name: str) -> list[str]:
    name = normalize("NFC", name)
    return [name, name.rpartition(".")[0]] if name.lower().endswith(EXTENSIONS) else [name]


def _spellings(folder: str) -> list[str]:
    """Return the paths that differ from `folder` only in how their accents are encoded."""
    if folder.isascii():
        return [folder]
    parent, name = os.path.split(folder)
    if name.isascii():
        return [os.path.join(found, name) for found in _spellings(parent)] if name else [folder]
    return [
        os.path.join(found, entry)
        for found in _spellings(parent)
        for entry in _names_in(found)
        if normalize("NFC", entry) == normalize("NFC", name)
    ]


def _names_in(folder: str) -> list[str]:
    with suppress(OSError, ValueError):
        return sorted(os.listdir(folder or "."))
    return []
