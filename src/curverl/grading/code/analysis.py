"""What tests' source says: whether they check anything, and which names they take from the program."""

import ast
import builtins
import datetime
import sys
from collections import Counter

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

# Tests often lean on the program's imports. These they get from the source, or `isclose` could be anything.
WELL_KNOWN = {
    "np": "numpy", "numpy": "numpy", "pytest": "pytest", "isclose": "math:isclose", "deepcopy": "copy:deepcopy",
    "Fraction": "fractions:Fraction", "Decimal": "decimal:Decimal",
    **{name: f"math:{name}" for name in ("fabs", "sqrt", "floor", "ceil")},
    **{name: f"collections:{name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple")},
    **{name: f"typing:{name}" for name in ("Any", "Dict", "List", "Optional", "Set", "Tuple")},
}  # fmt: skip
_KNOWN = {*vars(builtins), *WELL_KNOWN, "exit", "quit"}
_CHECKS = ("assert", "fail", "raises", "exit")


def definitions(tree: ast.Module) -> dict[str, Definition]:
    return {node.name: node for node in tree.body if isinstance(node, Definition)}


def loaded(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def bound(tree: ast.AST) -> set[str]:
    """In any scope."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
    return names


def is_test(node: ast.AST) -> bool:
    """Whether pytest or unittest would run this definition."""
    if isinstance(node, ast.ClassDef):
        return any(map(is_test, node.body)) or any("Test" in ast.unparse(base) for base in node.bases)
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")


def tests_in(statement: ast.AST) -> list[str]:
    """The tests that it defines, also under an `if`."""
    if isinstance(statement, Definition):
        return [statement.name] if is_test(statement) else []
    return [name for node in ast.iter_child_nodes(statement) if isinstance(node, ast.stmt) for name in tests_in(node)]


def _callee(node: ast.AST) -> str:
    return getattr(node.func, "id", getattr(node.func, "attr", "")) if isinstance(node, ast.Call) else ""


def _checks(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Assert | ast.Raise) or _callee(node).startswith(_CHECKS) for node in ast.walk(tree))


def require_checks(tree: ast.Module) -> None:
    """Raises ValueError unless running the tests reaches an assertion."""
    defined, used = definitions(tree), loaded(tree)
    reached: list[ast.stmt] = [node for node in tree.body if not isinstance(node, Definition) or is_test(node)]
    for node in reached:
        reached += [defined.pop(name) for name in loaded(node) & defined.keys()]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name not in used:
            patched = any("patch" in ast.unparse(decorator) for decorator in node.decorator_list)
            if len(node.args.args) > len(node.args.defaults) and not patched:
                raise ValueError(f"its test {node.name} takes arguments, and nothing calls it")
    if "check" in defined and "check" not in used:
        raise ValueError("its tests define check but never call it; call it, or add a column `entry_point`")
    if not any(map(_checks, reached)):
        raise ValueError("its tests run no assertion, so any program would pass")


def outside_names(tree: ast.Module, asked: set[str], helpers: set[str]) -> tuple[frozenset[str], tuple[str, ...]]:
    """The standard modules used without an import; and, if only known names are left, those that may be tested."""
    free, nodes = loaded(tree) - bound(tree) - helpers, list(ast.walk(tree))
    uses = Counter(node.id for node in nodes if isinstance(node, ast.Name))
    dotted = Counter(n.value.id for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name))
    for node in nodes:  # `datetime.now` is the class's, which the program imported.
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "datetime":
            dotted["datetime"] -= not hasattr(datetime, node.attr)
    modules = frozenset(name for name in (free - asked) & sys.stdlib_module_names if uses[name] == dotted[name])
    theirs = (free - modules - _KNOWN) | asked
    for node in nodes:
        for base in node.bases if isinstance(node, ast.ClassDef) else ():
            if isinstance(base, ast.Name) and base.id in theirs:
                raise ValueError(f"its tests subclass the program's {base.id}, which lives in another process")
    if theirs or any(map(_imports_solution, nodes)):
        return modules, ()
    # In `assert abs(sum(1, 2) - 3) < 1`, what is tested is the innermost call.
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in free]
    innermost = [call for call in calls if sum(inner in calls for inner in ast.walk(call)) == 1]
    if not innermost:
        raise ValueError("its tests use nothing that a program defines, so any program would pass")
    return modules, tuple(dict.fromkeys(map(_callee, sorted(innermost, key=lambda call: call.lineno))))


def _imports_solution(node: ast.AST) -> bool:
    if isinstance(node, ast.Import):
        return any(alias.name == "solution" for alias in node.names)
    return isinstance(node, ast.ImportFrom) and node.module == "solution" and node.names[0].name != "*"


def shared_statements(tree: ast.Module) -> list[str]:
    """What a program in one file with its tests could use: their standard imports, and records such as ListNode."""

    def is_shared(node: ast.stmt) -> bool:
        if isinstance(node, ast.ClassDef):
            methods = {member.name for member in node.body if isinstance(member, Definition)}
            return methods == {"__init__"} and not (node.bases or node.decorator_list or _checks(node))
        if isinstance(node, ast.Import):
            return all(alias.name in sys.stdlib_module_names for alias in node.names)
        return isinstance(node, ast.ImportFrom) and node.module in sys.stdlib_module_names - {"__future__"}

    return [ast.unparse(node) for node in tree.body if is_shared(node)]


class TypesOfHandles(ast.NodeTransformer):
    """Turns `type(x)` and `x.__class__` into `__type_of__(x)`, since a handle cannot answer for them."""

    def visit(self, node: ast.AST) -> ast.AST:
        match node := self.generic_visit(node):
            case ast.Call(ast.Name("type"), [value], []) | ast.Attribute(value, "__class__", ast.Load()):
                return ast.Call(ast.Name("__type_of__", ast.Load()), [value], [])
        return node
