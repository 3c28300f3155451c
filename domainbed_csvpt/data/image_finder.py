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
        self._entries, self._on_disk = cache(self._scan), cache(_on_disk)
        self._real_folder = cache(os.path.realpath)

    def find(self, name: str) -> list[str]:
        """Return the files that fit the name. Its suffix may be missing."""
        name = name.replace("\\", "/")
        folder, file = os.path.split(os.path.join(self.root, os.path.expanduser(name)))
        found = self._entries(folder).get(normalize("NFC", file), [])
        found = [file] if file in found else found
        if not (found or self._searches) and os.path.isfile(os.path.join(folder, file)):
            found = [file]  # the file system ignores case
        if found or not self._searches:
            return [os.path.join(self._on_disk(folder), file) for file in found]
        plain = "/" + unquote(name.rpartition("?d=")[2])  # a URL, as Label Studio exports it
        return (
            self._search("/" + name)
            or self._search(plain)
            or self._search(_UPLOAD_PREFIX.sub("", plain))
        )

    def real_path(self, path: str) -> str:
        """Return the same text for all the paths of one file."""
        folder, file = os.path.split(path)
        if path in self._links:
            return os.path.realpath(path)
        return os.path.join(self._real_folder(folder), file)

    def _scan(self, folder: str) -> dict[str, list[str]]:
        """Map the name of each file in a folder, with and without its suffix, to the files."""
        names = defaultdict(list)
        with suppress(OSError, ValueError), os.scandir(self._on_disk(folder) or ".") as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.is_symlink():
                    self._links.add(entry.path)
                if not entry.is_dir(follow_symlinks=False):
                    for key in _keys(entry.name):
                        names[key].append(entry.name)
        return names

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


def _on_disk(folder: str) -> str:
    """Return the folder's path with its accents encoded as the file system has them."""
    parent, name = os.path.split(folder)
    if folder.isascii() or os.path.isdir(folder):
        return folder
    parent = _on_disk(parent)
    with suppress(OSError):
        same = (
            n for n in os.listdir(parent or ".") if normalize("NFC", n) == normalize("NFC", name)
        )
        name = next(same, name)
    return os.path.join(parent, name)
