"""Feeds a DomainBed dataset that has its own loader or transform, and so can't be cached."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from ..data.feeds import Batch, BatchRequest, plain_requests
from ..data.splits import Indices
from ..hardware import usable_cores


class DatasetFeed:
    """Reads map-style datasets, one for each domain. Each applies its own transform."""

    def __init__(self, datasets: Sequence[Any], device: torch.device) -> None:
        self.datasets, self.device = datasets, device
        self.sizes = {f"number {i}": len(dataset) for i, dataset in enumerate(datasets)}
        self.digest = "-".join(map(str, self.sizes.values()))
        self._idle: list[DataLoader[Batch]] = []  # starting workers takes seconds without fork

    def labels(self, domain: int) -> Indices:
        everything = plain_requests(domain, np.arange(len(self.datasets[domain])))
        return torch.cat([labels for _, labels in self.batches(everything)]).cpu().numpy()

    def batches(self, requests: Iterable[BatchRequest]) -> Iterator[Batch]:
        loader = self._idle.pop() if self._idle else self._new_loader()
        cast(_Requests, loader.sampler).requests = requests
        yield from ((x.to(self.device), y.to(self.device)) for x, y in loader)
        self._idle.append(loader)

    def _new_loader(self) -> DataLoader[Batch]:
        in_memory = all(isinstance(dataset, TensorDataset) for dataset in self.datasets)
        workers = 0 if in_memory else min(usable_cores() - 1, 8)
        return DataLoader(
            _ByRequest(self.datasets),
            sampler=_Requests(),
            batch_size=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            generator=torch.Generator(),  # keeps the algorithm's random numbers untouched
        )


class _Requests:
    requests: Iterable[BatchRequest] = ()

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.requests)


class _ByRequest(Dataset[Batch]):
    def __init__(self, datasets: Sequence[Any]) -> None:
        self.datasets = datasets

    def __getitem__(self, request: BatchRequest) -> Batch:
        with torch.random.fork_rng(devices=[]):
            seed = np.random.SeedSequence(request.seed).generate_state(1).item()
            torch.default_generator.manual_seed(seed)
            return default_collate(
                [self.datasets[d][i] for d, indices in request.parts for i in indices.tolist()]
            )
