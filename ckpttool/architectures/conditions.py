"""The conditions in family files: comparisons of settings and numbers, with `//`, `and`, `or` and `not`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.FloorDiv: operator.floordiv,
}


def holds(condition: str, settings: Mapping[str, Any]) -> bool:
    """An absent setting is None. A condition that cannot be computed does not hold."""
    return bool(evaluate(condition, settings))


def evaluate(expression: str, settings: Mapping[str, Any]) -> Any:
    """None if it cannot be computed."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return settings.get(node.id)
            case ast.UnaryOp(op=ast.Not()):
                return not value(node.operand)
            case ast.BoolOp():
                for each in node.values:
                    if bool(result := value(each)) == isinstance(node.op, ast.Or):
                        break
                return result
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
        raise SyntaxError(ast.unparse(node))

    try:
        return value(ast.parse(expression, mode="eval").body)
    except (TypeError, ZeroDivisionError, SyntaxError):
        return None
