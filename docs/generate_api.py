"""Prints the Python API reference as Markdown, from the docstrings of the public packages.

uv run python docs/generate_api.py > docs/api.md
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PUBLIC_PACKAGES = ("agent", "agent.advisor", "agent.networks", "services", "simulations", "reports")
SOURCE_DIRECTORIES = [Path(__file__).parents[1] / name for name in ("agent", "services", "simulations")]
RESULT_MODULES = (
    "agent.responses",
    "agent.explanation.messages",
    "agent.policy.messages",
    "agent.policy.rules.messages",
    "agent.advisor.messages",
)
SECTION_TITLES = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}

INTRODUCTION = """\
# Python API reference

Generated from the docstrings by `docs/generate_api.py`. [The service page](service.md) has an example.

Inputs and results are immutable pydantic models. `model_dump()` gives their JSON form, and an input's `parse(data)`
validates one. `Mission`'s fields are the keys of [the mission file](missions.md).
"""


def format_docstring(member: Any) -> Iterator[str]:
    """Yield the paragraphs of a Google-style docstring."""
    for section in member.docstring.parse("google", warnings=False) if member.docstring else ():
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in SECTION_TITLES:
            items = (
                f"- `{getattr(item, 'name', item.annotation)}`: {join_lines(item.description)}"
                for item in section.value
            )
            yield f"{SECTION_TITLES[kind]}:\n\n" + "\n".join(items)
        elif kind in ("returns", "yields"):
            yield f"{kind.capitalize()}: " + join_lines(" ".join(item.description for item in section.value))


def join_lines(text: str) -> str:
    """Return `text` on one line."""
    return " ".join(text.split())


def format_signature(name: str, function: Any) -> str:
    """Return a function's parameters with their defaults, and its return type."""
    parameters: list[str] = []
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind.value == "keyword-only" and "*" not in parameters:
            parameters.append("*")
        default = "" if parameter.default is None else f" = {parameter.default}"
        parameters.append(f"{parameter.name}: {parameter.annotation}{default}")
    result = "" if function.name == "__init__" else f" -> {function.returns}"
    return f"`{name}({', '.join(parameters)}){result}`"


def format_field(field: Any) -> str:
    """Return the table row of a field or a property, without pydantic's constraints."""
    annotation = str(field.annotation)
    for expression in find_annotated_types(field.annotation):
        annotation = annotation.replace(str(expression), str(expression.slice.elements[0]))
    has_plain_default = field.value is not None and not str(field.value).startswith("Field(")
    default = f"`{field.value}`" if has_plain_default else ""
    cells = [f"`{field.name}`", f"`{annotation}`", default, join_lines(field.docstring.value)]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def find_annotated_types(expression: Any) -> Iterator[Any]:
    """Yield each `Annotated[...]` in a type expression, the outer ones first."""
    if isinstance(expression, griffe.Expr):
        if isinstance(expression, griffe.ExprSubscript) and str(expression.left) == "Annotated":
            yield expression
        for part in expression.iterate(flat=False):
            if part is not expression:
                yield from find_annotated_types(part)


def format_class(name: str, class_: Any) -> Iterator[str]:
    """Yield the paragraphs for a class. Methods without a docstring are those of a protocol that it implements."""
    if "__init__" in class_.members and class_.members["__init__"].lineno:
        yield format_signature(name, class_.members["__init__"])
    yield from format_docstring(class_)
    members = [member for member in class_.all_members.values() if member.docstring and member.name[0] != "_"]
    if fields := [member for member in members if member.is_attribute]:
        yield "\n".join(["| field | type | default | meaning |", "|---|---|---|---|", *map(format_field, fields)])
    for member in members:
        if member.is_function and not member.inherited:
            yield "**" + format_signature(member.name, member) + "**"
            yield from format_docstring(member)


def format_member(name: str, member: Any) -> Iterator[str]:
    """Yield the heading and the paragraphs for a class, a function or a type alias."""
    yield f"### {name}"
    if member.is_class:
        yield from format_class(name, member)
        return
    yield format_signature(name, member) if member.is_function else f"`{member.value}`"
    yield from format_docstring(member)


def format_reference() -> Iterator[str]:
    """Yield the paragraphs of the whole page."""
    yield INTRODUCTION.strip()
    root = griffe.load("stratagem", search_paths=SOURCE_DIRECTORIES, allow_inspection=False)
    documented_paths = set()
    for package_name in PUBLIC_PACKAGES:
        package = root[package_name]
        yield f"## {package.path}"
        yield from format_docstring(package)
        for name in map(str, package.exports):
            member = package.members[name]
            if member.is_module:  # The function is named as the module that defines it.
                member = member.members[name]
            documented_paths.add(member.canonical_path)
            yield from format_member(name, member)

    yield "## Nested types"
    yield "These appear as fields of the types above."
    for module_name in RESULT_MODULES:
        for name, member in root[module_name].members.items():
            is_new_class = not member.is_alias and member.is_class and member.path not in documented_paths
            if is_new_class and any(field.docstring for field in member.attributes.values()):
                yield from format_member(name, member)


if __name__ == "__main__":
    sys.stdout.buffer.write(("\n\n".join(format_reference()) + "\n").encode())
