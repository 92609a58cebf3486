"""Transcendental functions in integer arithmetic, whose results are equal on every machine."""

from functools import cache
from typing import Any, Final

# So far above a double's 53 bits that the result is correctly rounded in practice.
_PRECISION_BITS: Final = 160


def compute_function(name: str, operands: list[float]) -> float:
    """`name` is that of a function of C's math library. Its result must be finite."""
    context = _create_context()
    function = getattr(context, "power" if name == "pow" else name)
    return float(function(*[context.mpf(operand) for operand in operands]))


@cache
def _create_context() -> Any:
    # Few scripts need it, and the import would delay every start of the program.
    import mpmath

    context = mpmath.MPContext()
    context.prec = _PRECISION_BITS
    return context
