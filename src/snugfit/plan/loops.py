"""Lets the planner cut a PyTorch script's `for` loops short, to reach what comes after them."""

import ast
import builtins
import re
import runpy
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from typing import Any

from snugfit.plan.script import is_users

_HOOK = "__snugfit_loop__"
_READS_BYTECODE = re.compile("jit|vectorize")  # Numba's decorators.


def route_through(follow: Callable[[Iterable[Any]], Iterable[Any]]) -> None:
    """From now on, `for item in items` in the user's code means `for item in follow(items)`."""
    setattr(builtins, _HOOK, follow)


def install() -> None:
    route_through(lambda items: items)
    cached = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> Any:
        if is_users(loader.path):
            return _compile(loader.get_data(loader.path), loader.path, "exec")
        return cached(loader, fullname)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    vars(runpy)["compile"] = _compile


def _compile(source: bytes, path: str, mode: str) -> Any:
    tree = ast.parse(source, path, mode)
    if b"torch" in source:
        ast.fix_missing_locations(_Routing().visit(tree))
    return compile(tree, path, mode, dont_inherit=True)  # type: ignore[call-overload]


class _Routing(ast.NodeTransformer):
    def visit_For(self, node: ast.For) -> ast.AST:
        node.iter = ast.Call(ast.Name(_HOOK, ast.Load()), [node.iter], [])
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(_READS_BYTECODE.search(ast.unparse(one)) for one in node.decorator_list):
            return node
        return self.generic_visit(node)
