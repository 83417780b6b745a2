"""Keeps a tuned graph differentiable, for callers who leave autograd on."""

from typing import Any

import torch


def requires_grad(arg: Any) -> bool:
    return bool(getattr(arg, "requires_grad", False))


class WithGradients(torch.autograd.Function):
    """The tuned forward pass, with a backward pass in which PyTorch runs the graph again."""

    @staticmethod
    def forward(context: Any, function: Any, graph: Any, *args: Any) -> Any:
        context.graph = graph
        context.numbers = [None if torch.is_tensor(arg) else arg for arg in args]
        context.save_for_backward(*(arg if torch.is_tensor(arg) else None for arg in args))
        return tuple(function(*args))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        saved = zip(context.saved_tensors, context.numbers, strict=True)
        with torch.enable_grad():
            # As views, so that one tensor which is given twice has two gradients.
            args = [number if x is None else x.view_as(x) for x, number in saved]
            results = context.graph(*args)
        pairs = [pair for pair in zip(results, gradients, strict=True) if requires_grad(pair[0])]
        found = iter(
            torch.autograd.grad(
                [result for result, _ in pairs],
                list(filter(requires_grad, args)),
                [gradient for _, gradient in pairs],
                allow_unused=True,
                create_graph=torch.is_grad_enabled(),
            )
        )
        return None, None, *(next(found) if requires_grad(arg) else None for arg in args)
