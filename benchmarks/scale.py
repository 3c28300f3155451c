"""The time and memory of indexing and caching, as the number of generated images grows.

python benchmarks/scale.py SCRATCH

The files are 64 px and are cached for 56 px, so that 100,000 take 2.3 GB of disk.
"""

import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

from support import generate_images, hardware

from domainbed_csvpt.data.cache import ImageCache
from domainbed_csvpt.data.folders import read_domains

COUNTS = (10_000, 30_000, 100_000)


def index_and_cache(data: Path, cache: Path) -> None:
    def peak_mb() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    before, began = peak_mb(), time.perf_counter()
    domains, _ = read_domains(data)
    for domain in domains:
        assert domain.signature
    indexed = time.perf_counter()
    assert all(rows is not None for rows in ImageCache(cache, 10**10).fill(domains, 56))
    cached, count = time.perf_counter(), sum(len(domain.paths) for domain in domains)
    print(
        f"{count} images: indexing {indexed - began:.2f} s, caching {cached - indexed:.1f} s, "
        f"{1e6 * (cached - began) / count:.0f} us an image; "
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
