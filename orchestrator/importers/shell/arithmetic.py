"""The sums of `expr` and `$(( ))`, which scripts use to share a batch among GPUs."""

import ast
import operator
import re

PLAIN_SUM = re.compile(r"[\d\s()+*/%-]{1,200}", re.ASCII)
AS_IN_PYTHON = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def integer_of(expression: str) -> int | None:
    """None for anything but whole numbers and + - * / %."""
    if not PLAIN_SUM.fullmatch(expression) or re.search(r"[\d)]\s*\(", expression):
        return None
    try:
        return _value(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.BinOp() if type(node.op) in AS_IN_PYTHON:
            return AS_IN_PYTHON[type(node.op)](_value(node.left), _value(node.right))
        case ast.BinOp(op=ast.Div() | ast.Mod()):
            left, right = _value(node.left), _value(node.right)
            # The shell rounds towards zero, and Python downwards.
            quotient = abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
            return quotient if isinstance(node.op, ast.Div) else left - quotient * right
    raise ValueError
