"""Words the error for a pair that a check of whole columns has found to be wrong."""

from typing import NoReturn

from .._core.columns import entry
from . import operands, options, product
from .listing import Listing


def refuse(listing: Listing, place: int) -> NoReturn:
    """Raises, by checking that one pair as a ragged product is checked."""
    settings, device = listing.settings, listing.call.device
    result = place if listing.targets is None else listing.targets[place]
    names = product.Names(
        a=f"A_list[{place}]",
        b=f"B_list[{place}]",
        out=f"out[{result}]" + (f", which sum_into gives pair {place}," if listing.sums else ""),
        bias=f"bias[{place}]",
        alpha=f"alpha[{place}]" if options.is_for_each(settings.alpha) else "alpha",
        beta=f"beta[{result}]" if options.is_for_each(settings.beta) else "beta",
        has_trans_b=True,
    )
    a = operands.matrices(listing.a.view(place, device), names.a, 0)
    b = operands.matrices(listing.b.view(place, device), names.b, 0)
    out = listing.out.view(place, device) if listing.out else None
    bias = None
    if listing.bias and entry(listing.bias.rows, place):
        bias = listing.bias.view(place, device).entry(0)
    factors = entry(listing.alpha, place), entry(listing.beta, place)
    types = listing.wanted(), settings.precision
    product.build(listing.call, names, a, b, out, bias, *factors, *types)
    raise AssertionError("the checks of a list and of a product disagree")
