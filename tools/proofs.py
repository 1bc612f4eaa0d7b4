"""Where a cell's program ends and its proof starts."""

import ast
import io
import re
import tokenize


def _without_magic(source: str) -> str:
    return re.sub(r"\A%%run_script.*", "pass", source)


def parse(source: str) -> ast.Module:
    return ast.parse(_without_magic(source))


def called(node: ast.AST) -> str:
    call = node.value if isinstance(node, ast.Expr) else None
    return ast.unparse(call.func) if isinstance(call, ast.Call) else ""


def is_assertion(node: ast.AST) -> bool:
    """`assert_in_sync` is not one: readers are meant to use it."""
    return isinstance(node, ast.Assert) or bool(
        re.search(r"testing\.assert_\w+$|^assert_close$", called(node))
    )


def _proof_comment(code: str, statements: list[ast.stmt]) -> int | None:
    """The index of the first line that starts with `# Proof`, outside all statements and strings."""
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        line, column = token.start
        is_inside = any(each.lineno <= line <= (each.end_lineno or 0) for each in statements)
        if (
            token.type == tokenize.COMMENT
            and token.string.startswith("# Proof")
            and not (column or is_inside)
        ):
            return line - 1
    return None


def _last_assertions(lines: list[str], statements: list[ast.stmt]) -> int | None:
    """The index of the line where the closing assertions start, with the comments above them."""
    kept = list(statements)
    while kept and is_assertion(kept[-1]) and kept[-1].col_offset == 0:
        kept.pop()
    if len(kept) == len(statements):
        return None
    start, floor = statements[len(kept)].lineno - 1, (kept[-1].end_lineno or 0) if kept else 0
    while start > floor and lines[start - 1].startswith("#"):
        start -= 1
    return start


def start(source: str, error: str = "") -> int | None:
    """The index of the proof's first line. An assertion that fails, by the cell's `error`, is no proof."""
    statements = parse(source).body
    line = _proof_comment(_without_magic(source), statements)
    if line is None and "AssertionError" not in error:
        return _last_assertions(source.split("\n"), statements)
    return line
