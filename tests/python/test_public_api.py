"""What programs may rely on. Run this file to print today's list."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

MODULES = ["turnout", "turnout.comm", "turnout.torch", "turnout.hf"]
PROTOCOLS = {"__init__", "__call__", "__enter__", "__exit__", "__array__"}
PROTOCOLS |= {"__dlpack__", "__dlpack_device__"}
HERE = Path(__file__).parent


def signatures(function):
    """Names, order and defaults, without the types."""
    if inspect.isfunction(function):
        signature = inspect.signature(function)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return [str(inspect.Signature(bare))]
    found = []
    for text, _, defaults in function.__nb_signature__:
        source = re.sub(r"\\=?(\d+)", lambda m, d=defaults: repr(d[int(m[1])]), text)
        arguments = ast.parse(f"{source}: ...").body[0].args
        for node in ast.walk(arguments):
            if isinstance(node, ast.arg):
                node.annotation = None
        found.append(f"({ast.unparse(arguments)})")
    return found


def with_members(name, value):
    yield name, value
    if isinstance(value, type):
        is_own = value.__base__.__module__.startswith("turnout.integrations")
        members = {**(vars(value.__base__) if is_own else {}), **vars(value)}
        for member, attribute in sorted(members.items()):
            if member in PROTOCOLS or not member.startswith("_"):
                yield from with_members(f"{name}.{member}", attribute)


def public_objects():
    for path in MODULES:
        module = import_module(path)
        for name in module.__all__:
            yield from with_members(f"{path}.{name}", getattr(module, name))


def public_lines():
    for name, value in public_objects():
        if isinstance(value, type):
            yield f"class {name}({value.__base__.__name__})"
        elif inspect.isfunction(value) or hasattr(value, "__nb_signature__"):
            yield from (name + signature for signature in signatures(value))
        else:
            yield name


def test_the_names_and_signatures_are_those_released():
    assert list(public_lines()) == (HERE / "public_api.txt").read_text().splitlines()


def test_no_other_name_looks_public():
    for module in map(import_module, MODULES):
        shown = {n for n, v in vars(module).items() if n[0] != "_" and not inspect.ismodule(v)}
        assert shown <= set(module.__all__)


def test_the_reference_has_every_name():
    listed = set(re.findall(r"\w+", (HERE.parents[1] / "docs/python.md").read_text()))
    names = {line.partition("(")[0].rpartition(".")[2] for line in public_lines()}
    assert names - listed - PROTOCOLS == {"extra_repr"}


if __name__ == "__main__":
    print(*public_lines(), sep="\n")
