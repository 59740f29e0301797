"""Which modules of a model convert, and why the others don't. Reads no weight values."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain

from torch import nn

from bitlinear.experts import BitExperts, holds_experts, projections
from bitlinear.packed_module import PackedModule
from bitlinear.swap import roles
from bitlinear.swap.candidates import Candidate, linear_kind, obstacle, sharing_weights
from bitlinear.swap.patterns import matching
from bitlinear.swap.report import SkippedLayer
from bitlinear.swap.weight_uses import weight_users

ALREADY_PACKED = "already a BitLinear"
FLOAT_EXPERTS = "experts that are not ternary; name them in include to fit them"
_UNWANTED = "matches a skip pattern"


@dataclass(frozen=True)
class Selection:
    """`experts` has both projections of each module, one after the other.

    `embeddings` has the token embeddings and the heads over their vocabulary.
    """

    layers: list[Candidate] = field(default_factory=list)
    skipped: list[SkippedLayer] = field(default_factory=list)
    experts: list[Candidate] = field(default_factory=list)
    embeddings: list[Candidate] = field(default_factory=list)


def select_layers(
    model: nn.Module,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    embeddings: bool = False,
) -> Selection:
    """Sort a model's weights. `include` names heads, routers and float experts to fit after all."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    tables = roles.token_embeddings(model) if embeddings else set()
    if embeddings and not tables:
        raise ValueError(f"{type(model).__name__} has no token embedding to pack")
    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names_of[module].append(name)
    found = {
        module: names
        for module, names in names_of.items()
        if roles.is_linear(module) or holds_experts(module) or module in tables
    }
    if roles.is_linear(model) or model in tables:
        raise TypeError(
            "a lone layer cannot be swapped in place: use BitLinear.from_linear(layer), "
            "or wrap it in nn.Sequential"
        )
    if not found:
        raise ValueError(f"{type(model).__name__} has no nn.Linear or Conv1D layer to convert")

    chooser = _Chooser(model, found, names_of, skip, include)
    vocabularies = {getattr(table, "num_embeddings", None) for table in tables}
    for module in sorted(found, key=lambda module: module not in tables):
        if module in chooser.placed:
            continue
        if module in tables:
            reason = chooser.add_table(module)
        elif holds_experts(module):
            reason = chooser.add_experts(module)
        else:
            reason = chooser.add_linear(module, vocabularies)
        if reason:
            chooser.selection.skipped.append(SkippedLayer(found[module][0], reason))
    return chooser.selection


def has_bitnet_layers(model: nn.Module) -> bool:
    return any(linear_kind(module) == "bitnet" for module in model.modules())


class _Chooser:
    """Each `add_` method enters a module in the selection, or returns why it stays in floats."""

    def __init__(
        self,
        model: nn.Module,
        found: Iterable[nn.Module],
        names: dict[nn.Module, list[str]],
        skip: str | Iterable[str],
        include: str | Iterable[str],
    ) -> None:
        self.model, self.names = model, names
        every_name = list(chain.from_iterable(map(self._nameable, found)))
        self.unwanted = matching(skip, every_name, "skip")
        self.wanted = matching(include, every_name, "include")
        self.heads, self.routers = roles.output_heads(model), roles.routers(model)
        self.ties, self.used = sharing_weights(model), weight_users(model)
        self.selection = Selection()
        self.placed: set[nn.Module] = set()

    def add_linear(self, module: nn.Module, vocabularies: set[int | None]) -> str:
        kind, names = linear_kind(module), self.names[module]
        if kind is None:
            return ALREADY_PACKED
        if self.unwanted.intersection(names):
            return _UNWANTED
        candidate = Candidate(tuple(names), module, kind)
        reason = obstacle(module, kind, self.ties.get(module, [None])[0])
        if kind == "conv1d" and module in self.used["read"]:
            reason = reason or "the model reads its weight as [in, out]"
        is_asked_for = self._is_included(module, reason) or kind == "bitnet"
        if module in self.heads and not is_asked_for:
            if reason or candidate.shape[0] not in vocabularies:
                return f"output head, {reason}" if reason else "output head"
            self.selection.embeddings.append(candidate)
        elif module in self.routers and not is_asked_for:
            return "router"
        elif module in self.used["write"] and not is_asked_for:
            return "the model changes its weight as it runs"
        elif not reason:
            self.selection.layers.append(candidate)
        return reason

    def add_experts(self, module: nn.Module) -> str:
        if isinstance(module, BitExperts):
            return "already packed"
        if self.unwanted.intersection(self._nameable(module)):
            return _UNWANTED
        reason = obstacle(module, "experts", self.ties.get(module, [None])[0])
        is_included = self._is_included(module, reason)
        for projection in () if reason else projections(module):
            names = tuple(f"{name}.{projection}".lstrip(".") for name in self.names[module])
            self.selection.experts.append(Candidate(names, module, "experts", not is_included))
        return reason

    def add_table(self, table: nn.Module) -> str:
        """An embedding is packed with all that is tied to it, or not at all."""
        if isinstance(table, PackedModule):
            return "already packed"
        members = []
        for key in [f"{self.names[table][0]}.weight", *self.ties.get(table, ())]:
            name, _, attribute = key.rpartition(".")
            module = self.model.get_submodule(name)
            kind = "embedding" if isinstance(module, nn.Embedding) else linear_kind(module)
            if attribute != "weight" or kind not in ("embedding", "linear"):
                return f"tied to {key}"
            member = Candidate(tuple(self.names[module]), module, kind)
            reason = _UNWANTED if self.unwanted.intersection(member.names) else ""
            if reason := reason or obstacle(module, kind):
                return reason if module is table else f"tied to {key}"
            members.append(member)
        self.placed.update(member.module for member in members)
        self.selection.embeddings.append(replace(members[0], tied=tuple(members[1:])))
        return ""

    def _nameable(self, module: nn.Module) -> list[str]:
        """A pattern that names either weight of the experts stands for both."""
        names = self.names[module]
        parts = projections(module) if holds_experts(module) else ()
        return names + [
            f"{name}.{part}" for name in names for part in parts if hasattr(module, part)
        ]

    def _is_included(self, module: nn.Module, obstacle: str) -> bool:
        is_included = not self.wanted.isdisjoint(self._nameable(module))
        if is_included and obstacle:
            raise ValueError(f"{self.names[module][0]} cannot be included: {obstacle}")
        return is_included
