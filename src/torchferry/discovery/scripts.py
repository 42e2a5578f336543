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
    *("fit_one_cycle", "fine_tune", "system", "Popen", "rmtree"),
}
#: The functions and classes of libraries that call what they are given, as in `fire.Fire(main)`.
_LAUNCHERS = {"Fire", "run", "spawn", "launch", "notebook_launcher", "Process", "Thread"}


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
    called = {"__init__", "__call__"}
    methods: list[Definition] = []
    while pending:
        body, owner = pending.pop()
        reached = []
        for call in _calls_in(body):
            if last_name(call.func) in _WORK or _opens_for_writing(call) or _runs_a_trainer(call):
                return True
            called.add(last_name(call.func))
            callees = [call.func]
            if last_name(call.func) in _LAUNCHERS:
                callees += [*call.args, *(keyword.value for keyword in call.keywords)]
            for callee in callees:
                target = tree.resolve(callee, owner)
                if isinstance(target, Definition) and isinstance(target.node, ast.ClassDef):
                    methods += _methods_of(target, tree)
                elif isinstance(target, Definition):
                    reached.append(target)
        reached += [method for method in methods if method.node.name in called]
        for function in reached:
            if function not in followed:
                followed.add(function)
                pending.append((function.node.body, function.file))
    return False


def _methods_of(cls: Definition, tree: SourceTree) -> list[Definition]:
    """Its own, and those of its bases."""
    lineage = [cls]
    for each in lineage:
        bases = [tree.resolve(base, each.file) for base in getattr(each.node, "bases", [])]
        lineage += [base for base in bases if isinstance(base, Definition) and base not in lineage]
    return [Definition(each.file, node) for each in lineage for node in each.node.body if isinstance(node, Function)]


def _runs_a_trainer(call: ast.Call) -> bool:
    """A library's trainer cannot be followed, and `train` alone is also what sets a module's mode."""
    callee = call.func
    if not isinstance(callee, ast.Attribute) or callee.attr not in ("train", "run"):
        return False
    return "trainer" in ast.unparse(callee.value).lower()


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
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_is_main_guard, test.values))
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _opens_for_writing(call: ast.Call) -> bool:
    if last_name(call.func) != "open":
        return False
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = [argument.value for argument in arguments if isinstance(argument, ast.Constant)]
    return any(isinstance(mode, str) and mode.rstrip("bt+") in ("w", "a", "x") for mode in modes)
