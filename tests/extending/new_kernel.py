"""The kernel ``acme::attend``, which takes [tokens, batch, heads, size] and divides the logits."""

from typing import Any

from stabilizer.capture.backends.base import Backend, Invocation, operator_name
from stabilizer.records import AttentionCall


class AcmeKernel(Backend):
    def matches(self, function: Any) -> bool:
        return operator_name(function) == "acme::attend"

    def read(self, call: Invocation) -> AttentionCall:
        given = call.arguments  # by name, with the operator's defaults
        return AttentionCall(
            query=given["seekers"].permute(1, 2, 0, 3),  # to [batch, heads, tokens, size]
            key=given["targets"].permute(1, 2, 0, 3),
            scale=1 / given["divisor"],
            causal=not given["look_ahead"],
        )
