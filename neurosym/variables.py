"""`Variables`: the names and states that rules, constraints, models and distributions share."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from neurosym.columns import Columns
from neurosym.frames import Values
from neurosym.names import check_variable_count, listing, name_list, numbered, places_if_unnamed, unknown_name
from neurosym.states import BOOLEAN, Cut, Discrete, Domain, Real, State, numbered_states, source_states
from neurosym.tensors import side_by_side, widen

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor

MAX_TOTAL_STATES = 50_000_000


class Match(NamedTuple):
    """Where some variables lie among others."""

    columns: list[int]  # each variable's new number
    sources: dict[int, list[int]]  # for variables whose states move: the old position of each new state

    @property
    def is_identity(self) -> bool:
        return not self.sources and self.columns == list(range(len(self.columns)))


class Variables:
    """Named `outputs`, then named `inputs`. Each has named states, or is real.

    A bare tensor holds the positions of states. Anything keyed by name holds the states themselves.
    """

    #: A rule's Boolean means true even without a name. A model's unnamed states are only positions.
    are_rules: ClassVar = False

    def __init__(
        self, outputs: Iterable[str], inputs: Iterable[str] = (), domains: Mapping[str, Domain] | None = None
    ) -> None:
        """A name that `domains` leaves out is Boolean."""
        self.outputs, self.inputs = name_list(outputs), name_list(inputs)
        if not self.outputs:
            raise ValueError("a constraint needs at least one output")
        self.names = name_list(self.outputs + self.inputs)
        check_variable_count(len(self.names))
        self.domains = {name: (domains or {}).get(name, BOOLEAN) for name in self.names}
        self.sizes = [domain.size for domain in self.domains.values()]
        if sum(self.sizes) > MAX_TOTAL_STATES:
            raise ValueError(f"the variables have over {MAX_TOTAL_STATES:,} states in all")
        self.output_columns = Columns(self.outputs, [self.domains[name] for name in self.outputs], "outputs")
        self.input_columns = Columns(self.inputs, [self.domains[name] for name in self.inputs], "inputs")

    def _share(self, variables: "Variables") -> None:
        """For a subclass's constructor: have these variables, without checking them again."""
        for field in ("outputs", "inputs", "names", "domains", "sizes", "output_columns", "input_columns"):
            setattr(self, field, getattr(variables, field))

    @cached_property
    def states(self) -> dict[str, list[State] | None]:
        """Each variable's states in order, or `None` if it is real."""
        return {
            name: None if isinstance(domain, Real) else domain.states for name, domain in self.domains.items()
        }

    @property
    def width(self) -> int:
        """The logits in a row: one for each Boolean output, and one for each state of the others."""
        return self.output_columns.width

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Each variable's place among the outputs and then the inputs."""
        return {name: number for number, name in enumerate(self.names)}

    def encode(self, table: Values) -> "Tensor":
        """The outputs' positions `(..., outputs)` from a dict or DataFrame. Missing values become NaN."""
        return self.labels(table, "the table")

    def frame(self, y: Values) -> "DataFrame":
        """A DataFrame of the states in `y`, `(..., outputs)` flattened."""
        return self.output_columns.frame(self.output_columns.checked(self.labels(y, "y").cpu(), "y"))

    def labels(self, y: Values, what: str, partial: bool = False) -> "Tensor":
        """Checked positions `(..., outputs)` as floats, with NaN for unknown."""
        positions = widen(self.output_columns.tensor(y, what, partial).detach())
        return self.output_columns.checked(self.output_columns.without_padding(positions), what)

    def known_inputs(
        self, given: "Values | None", like: "Tensor", mask: "Tensor | None" = None
    ) -> "Tensor | None":
        """The circuit's state for each input, `(..., inputs)`, in the dtype and on the device of `like`.

        Rows where `mask` is false may hold anything.
        """
        if given is None:
            if self.inputs:
                raise ValueError(
                    f"the rules have inputs, {listing(self.inputs)}: pass their values as `given`"
                )
            return None
        if not self.inputs and hasattr(given, "keys"):
            return None
        columns = self.input_columns
        values = columns.tensor(given, "given").detach().to(like.device)
        if not self.inputs:
            return None
        if mask is not None:
            values = values.where(mask.unsqueeze(-1), False)
        if not columns.has_reals:
            return columns.checked(values.to(like), "given", unknown=False)
        values = widen(values) if values.is_floating_point() else values.double()
        return columns.intervals(columns.checked(values, "given", unknown=False)).to(like)

    def assignment(self, y: Values, given: "Values | None") -> "Tensor":
        """Outputs and inputs side by side, `(..., variables)`. A table `y` may hold the inputs too."""
        labels = self.labels(y, "y")
        if given is None and self.inputs and self.input_columns.occur_in(y):
            given = y
        return side_by_side(labels, self.known_inputs(given, labels))

    def numbers_of(self, variables: Iterable[int | str]) -> list[int]:
        """From names, or from numbers that count from 0."""
        known: dict[int | str, int] = {number: number for number in range(len(self.names))}
        known.update(self.numbers.items())
        listed = [variables] if isinstance(variables, str) else list(variables)
        if unknown := [variable for variable in listed if variable not in known]:
            if isinstance(unknown[0], str):
                raise ValueError(unknown_name(unknown[0], self.names))
            raise ValueError(f"variables are numbered from 0 to {len(self.names) - 1}, got {unknown[0]}")
        return [known[variable] for variable in listed]

    def expanded_names(self, names: Iterable[str]) -> list[str]:
        """The names, with each array's elements in place of its own name."""
        arrays = self.output_columns.arrays | self.input_columns.arrays
        return [
            element
            for name in name_list(names)
            for element in (arrays[name].elements if name in arrays and name not in self.numbers else [name])
        ]

    def with_columns(self, outputs: Iterable[str], inputs: Iterable[str] | None) -> "Variables":
        """These variables in a new order, in which a name may change sides and new names are Boolean."""
        outputs = self.expanded_names(outputs)
        kept_inputs = [name for name in self.inputs if name not in outputs]
        variables = Variables(
            outputs, kept_inputs if inputs is None else self.expanded_names(inputs), self.domains
        )
        if missing := [name for name in self.names if name not in variables.numbers]:
            raise ValueError(f"the new order leaves out {listing(missing)}")
        return variables

    def with_names(self, names: Mapping[str, str]) -> "Variables":
        """These variables, with some under new names."""
        if unknown := [name for name in names if name not in self.numbers]:
            raise ValueError(unknown_name(unknown[0], self.names))
        outputs, inputs = ([names.get(name, name) for name in side] for side in (self.outputs, self.inputs))
        return Variables(outputs, inputs, dict(zip(outputs + inputs, self.domains.values(), strict=True)))

    def match(self, target: "Variables", whole: bool = False) -> Match:
        """Where these variables and their states lie in `target`, which may have more unless `whole`.

        They meet by name, and by position only if one side has no names.
        """
        if self.names == target.names and self.domains == target.domains:
            return Match(list(range(len(self.names))), {})
        partners = self.partners(target)
        if whole and len(target.names) > len(partners):
            extra = sorted(set(target.names) - set(partners), key=target.numbers.__getitem__)
            raise ValueError(f"both sides need the same variables, but one lacks {listing(extra)}")
        by_position, sources = partners is not self.names, {}
        for number, (own, partner) in enumerate(zip(self.domains.values(), partners, strict=True)):
            theirs = target.domains[partner]
            if own == theirs:
                continue
            positions = source_states(own, theirs)
            is_alike = type(own) is type(theirs) and own.size == theirs.size
            if by_position and is_alike and not (positions and (self.are_rules or target.are_rules)):
                continue
            if positions is None:
                raise ValueError(f"{partner!r} has the states {own} on one side, and {theirs} on the other")
            if positions != list(range(own.size)):
                sources[number] = positions
        return Match([target.numbers[partner] for partner in partners], sources)

    def partners(self, target: "Variables") -> list[str]:
        """The name in `target` of each of these variables."""
        missing = [name for name in self.names if name not in target.numbers]
        if not missing:
            return self.names
        ours, theirs = places_if_unnamed(self.names), places_if_unnamed(target.names)
        if len(missing) == len(self.names) == len(target.names) and (ours or theirs):
            in_place = dict(zip(theirs or range(len(missing)), target.names, strict=True))
            return [in_place[place] for place in ours or range(len(missing))]
        raise ValueError(
            f"variables meet by name, but the other side lacks {listing(missing)}; "
            f"it has {listing(target.names)}"
        )

    def as_outputs(self) -> "Variables":
        """All as outputs, as a model has them."""
        return Variables(self.names, (), self.domains)

    def same_columns(self, other: "Variables") -> bool:
        """Whether a tensor means the same to both."""
        return (self.outputs, self.inputs, self.domains) == (other.outputs, other.inputs, other.domains)

    def to_json(self) -> dict[str, Any]:
        runs = itertools.groupby(self.domains.values())
        domains = [[_domain_to_json(domain), len(list(run))] for domain, run in runs]
        return {"outputs": self.outputs, "inputs": self.inputs, "domains": domains}

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Variables":
        domains = (itertools.repeat(_domain_from_json(domain), count) for domain, count in fields["domains"])
        names = [*fields["outputs"], *fields["inputs"]]
        by_name = dict(zip(names, itertools.chain.from_iterable(domains), strict=True))
        return Variables(fields["outputs"], fields["inputs"], by_name)


def numbered_variables(
    sizes: Sequence[int], names: Iterable[str] | None = None, real: Collection[int] = ()
) -> Variables:
    """Outputs whose states are 0, 1, ..., but for the `real` ones. Without `names`, they have none."""
    listed, states = numbered(len(sizes) if names is None else names), cache(numbered_states)
    domains: dict[str, Domain] = {name: states(int(size)) for name, size in zip(listed, sizes, strict=True)}
    return Variables(listed, (), domains | {listed[number]: Real() for number in real})


def united(parts: Sequence[Variables]) -> Variables:
    """All the parts' variables, in order of first use. A real one has the cuts of every part."""
    outputs = dict.fromkeys(name for part in parts for name in part.outputs)
    inputs = dict.fromkeys(name for part in parts for name in part.inputs)
    if clashes := sorted(outputs.keys() & inputs.keys()):
        raise ValueError(f"{clashes[0]!r} is an output of one constraint and an input of another")
    domains: dict[str, Domain] = {}
    for part in parts:
        for name, domain in part.domains.items():
            known = domains.setdefault(name, domain)
            if isinstance(known, Real) and isinstance(domain, Real):
                domains[name] = Real(tuple(sorted({*known.cuts, *domain.cuts})))
    return Variables(outputs, inputs, domains)


def _domain_to_json(domain: Domain) -> dict[str, Any]:
    if isinstance(domain, Real):
        return {"cuts": domain.cuts} | ({"dtype": domain.dtype} if domain.dtype else {})
    if domain.first_number is not None and domain.array.dtype.kind == "i":
        return {"range": [domain.first_number, domain.first_number + domain.size]}
    return {"states": domain.states}


def _domain_from_json(fields: Mapping[str, Any]) -> Domain:
    if "cuts" in fields:
        return Real(tuple(Cut(*cut) for cut in fields["cuts"]), fields.get("dtype", ""))
    domain = Discrete(range(*fields["range"]) if "range" in fields else fields["states"])
    return BOOLEAN if domain.is_boolean else domain
