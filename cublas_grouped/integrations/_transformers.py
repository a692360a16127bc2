"""The forward pass of a transformers experts module."""

from typing import Any

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._api import ragged_matmul
from ._routing import Routing


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register("cublas_grouped", experts_forward)


def experts_forward(self: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """An id past the last expert is another rank's. Its rows are in no group, so come out zero."""
    routing = Routing.of(top_k_index, self.num_experts, top_k_index.shape[-1])

    def project(x: Any, name: str) -> Any:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        weights, trans_b = getattr(self, name), not self.is_transposed
        return ragged_matmul(x, weights, offsets=routing.offsets, bias=bias, trans_b=trans_b)

    x = routing.spread(hidden_states)
    x = (
        self._apply_gate(project(x, "gate_up_proj"))
        if self.has_gate
        else self.act_fn(project(x, "up_proj"))
    )
    y = project(x, "down_proj") * top_k_weights.flatten()[routing.order, None]
    return routing.collect(y).to(hidden_states.dtype)
