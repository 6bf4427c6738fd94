"""An MCP server with one tool: exact arithmetic."""

from __future__ import annotations

import ast
import operator
from fractions import Fraction

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_MAX_LENGTH = 200  # characters; with no powers, that bounds the work too
server = MCPServer("calculator", log_level="WARNING")


def _evaluate(node: ast.expr) -> Fraction:
    """Return the exact value of a parsed expression. Anything but numbers and the four operators is refused."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign):
            return -_evaluate(node.operand) if isinstance(sign, ast.USub) else _evaluate(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError


@server.tool()
def calculate(expression: str) -> str:
    """Work out an expression of numbers, + - * / and brackets."""
    if len(expression) > _MAX_LENGTH:
        raise ToolError(f"the expression is longer than {_MAX_LENGTH} characters")
    try:
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
        return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except (SyntaxError, ValueError, OverflowError):
        raise ToolError("only numbers, + - * / and brackets are allowed") from None


if __name__ == "__main__":
    server.run()
