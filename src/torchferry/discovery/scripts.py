"""Tells, from its syntax, whether importing a file would set work going: training, or writing files.

    model = Net()                    harmless, as is a quick test of the model
    for batch in loader:
        loss.backward()              work, unless it is under `if __name__ == "__main__":`
    main()                           work, if `main` does any

Calls are followed through the repo's functions, and through its classes' constructors and methods.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from torchferry.discovery.source_tree import Definition, Function, SourceFile, SourceTree, last_name

#: The functions and methods that train, that read a data set, or that leave something behind.
_WORK = {
    *("backward", "zero_grad", "step", "fit", "DataLoader", "SummaryWriter", "init_process_group"),
    *("save", "savez", "savefig", "save_image", "imwrite", "imsave", "write_text", "write_bytes", "touch"),
    *("system", "Popen", "rmtree"),
}


def work_on_import(file: SourceFile, tree: SourceTree) -> str | None:
    """The place of the first top-level statement that does work, or None if the file is safe to import."""
    body = file.tree.body
    if not does_work(body, file, tree):
        return None
    first = next(statement for end, statement in enumerate(body, 1) if does_work(body[:end], file, tree))
    return f"{file.label}:{first.lineno}"


def does_work(statements: Sequence[ast.stmt], file: SourceFile, tree: SourceTree) -> bool:
    pending = [(statements, file)]
    followed = set()
    called = set()
    methods: list[Definition] = []
    while pending:
        body, owner = pending.pop()
        reached = []
        for call in _calls_in(body):
            if last_name(call.func) in _WORK or _opens_for_writing(call):
                return True
            called.add(last_name(call.func))
            target = tree.resolve(call.func, owner)
            if isinstance(target, Definition) and isinstance(target.node, ast.ClassDef):
                methods += [Definition(target.file, node) for node in target.node.body if isinstance(node, Function)]
            elif isinstance(target, Definition):
                reached.append(target)
        reached += [method for method in methods if method.node.name in called or method.node.name == "__init__"]
        for function in reached:
            if function not in followed:
                followed.add(function)
                pending.append((function.node.body, function.file))
    return False


def _calls_in(nodes: Sequence[ast.AST]) -> Iterator[ast.Call]:
    """The calls that run with these statements on import."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If) and _is_main_guard(node.test):
            pending += node.orelse
        elif not isinstance(node, Function | ast.Lambda):
            pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Call):
            yield node


def _is_main_guard(test: ast.expr) -> bool:
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _opens_for_writing(call: ast.Call) -> bool:
    if last_name(call.func) != "open":
        return False
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [argument.value for argument in arguments if isinstance(argument, ast.Constant)]
    return any(isinstance(mode, str) and mode.rstrip("bt+") in ("w", "a", "x") for mode in modes)
