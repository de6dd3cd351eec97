"""The agent's one tool. `rolltap` offers this file's public functions to the model."""

import ast
import operator

_OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str:
    """Work out an arithmetic expression."""
    return f"{_value(ast.parse(expression.strip(), mode='eval').body):.15g}"


def _value(node: ast.expr) -> float:
    # The model writes the expression, so it is never given to `eval`.
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.UnaryOp(operation, operand) if type(operation) in _OPERATIONS:
            return _OPERATIONS[type(operation)](_value(operand))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
            return _OPERATIONS[type(operation)](_value(left), _value(right))
    raise ValueError("Use only numbers, + - * / and brackets.")
