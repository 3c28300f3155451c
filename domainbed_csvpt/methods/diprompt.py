"""DiPrompT: Algorithm 1 of the supplement to Bai et al., "DiPrompT: Disentangled Prompt Tuning for
Multiple Latent Domain Generalization in Federated Learning" (CVPR 2024).

The supplement numbers its equations and does not print them: (2) to (7) are a reconstruction.
B is the batch, C the classes, M the domain prompts, L the context vectors, F the feature's width.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import MOST_PROMPTS, Words
from ..data.feeds import Batch
from ..errors import InputError
from ..model.class_text import as_words, check_distinct
from ..model.heads import CosineHead
from .averaging import beta_share
from .promptfl import (
    START_DEVIATION,
    ContextSettings,
    PromptFL,
    descend,
    logits,
    sentences,
)
from .rounds import (
    SERVER_ONLY,
    FederatedTask,
    Local,
    Steps,
    Tensors,
    Update,
    cosine_head,
    on_cpu,
    weighted,
)

GLOBAL = "text.global"  # [L, width]
DOMAINS = "text.domains"  # [M, L + 1, width]: the last vector is the domain token

# (7) only holds Q near its own past, so Q can tell domains apart no better than it does at the
# start. That is why it starts from words, and not at random as G and D do.
_QUERY_START = "this is an image in one of several styles, and what it shows is a picture of a"
_QUERY_NOISE = 0.002  # at its average exactly, Q's gradient would be rounding error
_QUERY_MEMORY = 0.99


class DiPrompTSettings(ContextSettings):
    n_domain_prompts: int | None = Field(default=None, gt=0, le=MOST_PROMPTS)
    domain_words: list[Words] = []
    diprompt_lambda: float = Field(default=1.0, ge=0)
    diprompt_beta: float = Field(default=0.2, gt=0)


class EnsembleHead(CosineHead):
    """A head that gives each image its own class embeddings, Z = Z_G + Σ w_m Z_m.

    `weight` is Z_G, and `domains` the unit vectors Z_m, [M, classes, F].
    """

    def __init__(self, n_features: int, n_classes: int, n_domains: int) -> None:
        super().__init__(n_features, n_classes)
        self.domains = nn.Parameter(torch.zeros(n_domains, n_classes, n_features))

    def forward(self, features: Tensor) -> Tensor:
        features = F.normalize(features, dim=1)
        best = torch.einsum("bf,mcf->bmc", features, self.domains).amax(2)
        shares = best.clamp(min=1e-6)  # a cosine can be negative, and a weight must not
        shares = shares / shares.sum(1, keepdim=True)
        classes = self.weight + torch.einsum("bm,mcf->bcf", shares, self.domains)
        return self.scale * (F.normalize(classes, dim=2) * features[:, None]).sum(2)


def complete(
    task: FederatedTask, given: Mapping[str, Any], sources: Sequence[str]
) -> dict[str, Any]:
    count, words = task.settings.n_domain_prompts, task.settings.domain_words
    if words and count not in (None, len(words)):
        raise InputError(f"setting domain_words has {len(words)} names for {count} domain prompts")
    if words or (sources and count in (None, len(sources))):
        return {"domain_words": words or [as_words(name) for name in sources]}
    if count is None:
        raise InputError("DiPrompT needs the setting n_domain_prompts, or domain_words")
    return {"domain_words": [f"number {m + 1}" for m in range(count)]}


def start(task: FederatedTask) -> Tensors:
    names, shape = task.settings.domain_words, (task.settings.n_context, task.text.width)
    check_distinct(task.text.tower, names, "domain_words")
    task.text.tower.tokenize(_with_domains(task), shape[0])  # the longest texts must fit
    tokens = torch.stack(
        [task.text.tower.vectors(name).mean(0, keepdim=True).cpu() for name in names]
    )
    domains = torch.cat([START_DEVIATION * torch.randn(len(names), *shape), tokens], dim=1)
    return {
        GLOBAL: START_DEVIATION * torch.randn(shape),
        DOMAINS: domains,
        SERVER_ONLY + DOMAINS: domains,
    }


def client_step(
    task: FederatedTask, shared: Tensors, private: Tensors, batches: Iterable[Batch], round_: int
) -> Local:
    settings, query = task.settings, _Query(task, private)
    common = task.trainable(shared[GLOBAL])
    # One tensor each, so that Adam leaves alone a prompt that no sample chose.
    domains = [task.trainable(prompt) for prompt in shared[DOMAINS]]
    optimizer = torch.optim.Adam(
        [common, *domains], settings.lr, weight_decay=settings.weight_decay
    )
    targets = task.embedded([f"a photo of a {text}" for text in _with_domains(task)])
    losses, choices = [], []
    for features, labels in batches:
        choices.append(chosen := query.update_and_choose(features, labels))
        used = chosen.unique().tolist()
        prompts = torch.stack([d if m in used else d.detach() for m, d in enumerate(domains)])
        z_global = task.text(sentences(task), common)
        z_domains = task.text(sentences(task), prompts)  # [M, C, F]
        under_own = logits(task, features, z_domains)[range(len(labels)), chosen]  # [B, C]
        pull = contrast(z_domains, targets.view_as(z_domains), labels, chosen)
        global_loss = F.cross_entropy(logits(task, features, z_global), labels)  # (2)
        domain_loss = F.cross_entropy(under_own, labels) + pull  # (3)
        losses.append(descend(optimizer, global_loss + settings.diprompt_lambda * domain_loss))
    tensors = on_cpu({GLOBAL: common, DOMAINS: torch.stack(domains)})
    return Local(tensors, losses, query.private(), choices)


def contrast(z_domains: Tensor, targets: Tensor, labels: Tensor, chosen: Tensor) -> Tensor:
    """Return a loss that pulls each sample's D_m to its written prompt, away from other D_i."""
    own = z_domains[chosen, labels]  # [B, F]
    cosines = torch.einsum("bf,mbf->bm", own, z_domains[:, labels].detach())
    wanted = (own * targets[chosen, labels]).sum(1, keepdim=True)
    return F.cross_entropy(cosines.scatter(1, chosen[:, None], wanted), chosen)


def server_step(
    task: FederatedTask, state: Tensors, updates: Sequence[Update], round_: int
) -> Tensors:
    common = weighted([u.tensors[GLOBAL] for u in updates], [u.size for u in updates])
    domains = state[DOMAINS].clone()
    for m, sent in enumerate(state[DOMAINS]):  # (4)
        if users := [u for u in updates if not torch.equal(u.tensors[DOMAINS][m], sent)]:
            changes = [u.tensors[DOMAINS][m] - sent for u in users]
            domains[m] += weighted(changes, [u.size for u in users])
    share = beta_share(round_ + 1, task.rounds, task.settings.diprompt_beta)
    kept = torch.lerp(state[SERVER_ONLY + DOMAINS], domains, share)  # (5)
    return {GLOBAL: common, DOMAINS: domains, SERVER_ONLY + DOMAINS: kept}


@torch.no_grad()
def stored(task: FederatedTask, state: Tensors) -> Tensors:
    common, domains = state[GLOBAL], state[SERVER_ONLY + DOMAINS]
    z_global = task.text(sentences(task), common.to(task.device))
    z_domains = task.text(sentences(task), domains.to(task.device))
    head = cosine_head(z_global, task.text.scale) | {"head.domains": z_domains.cpu()}
    return {GLOBAL: common, DOMAINS: domains, **head}


class _Query:
    """Holds Q and its moving average, which never leave their client."""

    def __init__(self, task: FederatedTask, private: Tensors) -> None:
        if not private:
            words, length = task.text.tower.vectors(_QUERY_START).cpu(), task.settings.n_context
            average = words.repeat(length, 1)[-length:]
            private = {
                "query": average + _QUERY_NOISE * torch.randn(average.shape),
                "average": average,
            }
        self._task, self._query = task, task.trainable(private["query"])
        self._average = private["average"].to(task.device, copy=True)
        self._optimizer = torch.optim.Adam([self._query], task.settings.lr)
        self._asked: Tensor | None = None  # the text features of Q as it is now

    def update_and_choose(self, features: Tensor, labels: Tensor) -> Tensor:
        if len(self._task.settings.domain_words) == 1:
            return torch.zeros_like(labels)
        asked = self._texts(self._query) if self._asked is None else self._asked
        steady = self._texts(self._average)
        now, before = (self._log_probabilities(z, features, labels) for z in (asked, steady))
        divergence = F.kl_div(now, before, reduction="batchmean", log_target=True)
        descend(self._optimizer, F.mse_loss(asked, steady) + divergence)  # (7)
        self._average.lerp_(self._query.detach(), 1 - _QUERY_MEMORY)
        self._asked = self._texts(self._query)
        return self._log_probabilities(self._asked, features, labels).argmax(1)  # (6)

    def private(self) -> Tensors:
        return on_cpu({"query": self._query, "average": self._average})

    def _texts(self, prompt: Tensor) -> Tensor:
        texts = self._task.text(_with_domains(self._task), prompt)
        return texts.unflatten(0, (-1, len(self._task.classes)))  # [M, C, F]

    def _log_probabilities(self, texts: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Return the log probability of each domain, given each sample's class, as [B, M]."""
        return logits(self._task, features, texts)[range(len(labels)), :, labels].log_softmax(1)


def _with_domains(task: FederatedTask) -> list[str]:
    names = task.settings.domain_words
    return [f"{words} with the domain of {name}." for name in names for words in task.text.words]


class DiPrompT(PromptFL):
    Settings = DiPrompTSettings
    defaults = {"lr": 5e-4, "batch_size": 16}
    federated = Steps(start, client_step, stored, server_step, complete)

    def make_head(self, n_features: int, n_classes: int) -> EnsembleHead:
        return EnsembleHead(n_features, n_classes, len(self.settings.domain_words))
