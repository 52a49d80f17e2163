"""The sizes that a graph was traced as variables, and what follows from them at each call."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from outboard.pytorch import internals

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _numbers_of(value: Any) -> Iterator[Any]:
    if not torch.is_tensor(value):
        yield value
    elif value.layout == torch.strided:
        yield from (*value.shape, *value.stride(), value.storage_offset())


def formula_of(number: Any) -> Any:
    """Return a plain number, or a SymPy expression. A SymInt would keep its whole trace alive."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


class Symbols:
    def __init__(self, examples: Sequence[Any]) -> None:
        sources: dict[Any, tuple[int, int]] = {}
        # Integers first: they are the cheapest to read.
        for position, example in sorted(enumerate(examples), key=lambda e: torch.is_tensor(e[1])):
            for place, number in enumerate(_numbers_of(example)):
                if isinstance(number, torch.SymInt) and formula_of(number).is_Symbol:
                    sources.setdefault(formula_of(number), (position, place))
        self._symbols = tuple(sources)
        self._places = tuple(place for _, place in sources.values())
        self.positions = tuple(position for position, _ in sources.values())

    def read(self, *inputs: Any) -> tuple[int, ...]:
        """Return the symbols' values, from the graph's inputs at `positions`."""
        pairs = zip(inputs, self._places, strict=True)
        return tuple(int([*_numbers_of(value)][place]) for value, place in pairs)

    def decide(self, example: Any) -> bool:
        """Whether the inputs' sizes decide this value's. Those that depend on data do not."""
        numbers = (n for leaf in internals.tree_leaves(example) for n in _numbers_of(leaf))
        free = (formula_of(n).free_symbols for n in numbers if isinstance(n, SYMBOLIC))
        return all(symbols.issubset(self._symbols) for symbols in free)

    def evaluate(self, formula: Any, values: Sequence[int]) -> Any:
        if isinstance(formula, int | float):
            return formula
        from sympy import Integer  # type: ignore[import-untyped]

        result = formula.xreplace(dict(zip(self._symbols, map(Integer, values), strict=False)))
        if getattr(result, "is_Boolean", False):
            return bool(result)
        return int(result) if formula.is_integer else float(result)
