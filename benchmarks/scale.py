"""The time and memory of indexing, caching and the search for copies, by the number of images.

python benchmarks/scale.py SCRATCH

The generated files are 64 px and are cached for 56 px, so that 200,000 take 6 GB of disk.
"""

import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

from support import generate_images, hardware

from domainbed_csvpt.config import Settings
from domainbed_csvpt.data.copies import clusters_in
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.data.images import THUMBNAIL, Plane, large_plane
from domainbed_csvpt.data.pixels import thumbnails_of
from domainbed_csvpt.data.reading import readable

COUNTS = (20_000, 60_000, 200_000)


def index_and_cache(data: Path, cache: Path) -> None:
    def peak_mb() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    before, began = peak_mb(), time.perf_counter()
    domains, _ = read_domains(data)
    for domain in domains:
        assert domain.signature
    indexed = time.perf_counter()
    os.environ["CSVPT_CACHE"] = str(cache)
    readable(domains, (), Settings(), [THUMBNAIL, Plane(56), large_plane(56)])
    cached, count = time.perf_counter(), sum(len(domain.paths) for domain in domains)
    clusters_in(thumbnails_of(domains))
    print(
        f"{count} images: indexing {indexed - began:.2f} s, caching {cached - indexed:.1f} s, "
        f"{1e6 * (cached - began) / count:.0f} us an image; "
        f"copies {time.perf_counter() - cached:.1f} s; "
        f"peak memory {peak_mb():.0f} MB, {peak_mb() - before:.0f} MB more than before"
    )


def main(scratch: Path) -> None:
    print(hardware(), flush=True)
    for count in COUNTS:
        data = generate_images(scratch / f"scale-{count}", dict.fromkeys("abcd", count // 4), 64)
        cache = scratch / "scale-cache"
        subprocess.run([sys.executable, __file__, data, cache], check=True)  # for a fresh peak
        shutil.rmtree(cache)


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[1:]]
    index_and_cache(*paths) if len(paths) == 2 else main(*paths)
