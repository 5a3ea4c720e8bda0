"""What a standby reads in the user's source."""

import ast
import os
import re
from types import CodeType

_NAME = r"""\s*["'](\w+)["']"""
_SETS = re.compile(
    rf"environ\[{_NAME}\s*\]\s*\+?=(?!=)|(?:environ\.setdefault|environ\.pop|putenv)\({_NAME}"
)


def variables_set_in(source: str) -> list[str]:
    return [assigned or passed for assigned, passed in _SETS.findall(source)]


def _only_imports(statement: ast.AST) -> bool:
    """Running it twice must be the same as running it once."""
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Pass():
            return True
        case ast.Expr(ast.Constant()) | ast.Assign([ast.Name()], ast.Constant()):
            return True
        case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING"), _, []):
            return True
        case ast.Try(body, handlers, otherwise, []):
            handling = [inner for handler in handlers for inner in handler.body]
            return all(map(_only_imports, [*body, *handling, *otherwise]))
    return False


def split(path: str) -> tuple[CodeType, str | None]:
    """Gives the imports with which a script begins, and what comes between those and any others."""
    with open(path, "rb") as file:
        body = ast.parse(file.read(), path).body
    end = next((at for at, one in enumerate(body) if not _only_imports(one)), len(body))
    imports = compile(ast.Module(body[:end], []), path, "exec", dont_inherit=True)
    if not any(isinstance(one, ast.Import | ast.ImportFrom) for one in body[end:]):
        return imports, None
    variables = variables_set_in(ast.unparse(body[end]))
    what = f"sets {variables[0]}" if variables else "is no import"
    return imports, f"{os.path.basename(path)}:{body[end].lineno}, which {what}"
