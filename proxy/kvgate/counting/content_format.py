"""Tells from a template's source whether it wants message content as a string or as parts.

The answer must be vLLM's, right or wrong: parts if some loop runs over a message's content.
"""

from collections.abc import Iterator

from jinja2 import nodes


def wants_parts(template: nodes.Template) -> bool:
    lists = _names_for_messages(template)
    loops = list(template.find_all(nodes.For))
    messages = {_name(loop.target) for loop in loops if _name(_source(loop.iter)) in lists}
    if any(_is_content(loop.iter, messages) for loop in loops):
        return True

    in_macros = set()
    for macro in template.find_all(nodes.Macro):
        parameters = set(_content_parameters(template, macro, messages))
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if _name(loop.iter) in parameters:
                return True
    return any(_name(loop.iter) == "content" for loop in loops if id(loop) not in in_macros)


def _names_for_messages(template: nodes.Template) -> set[str]:
    """`messages`, and every variable that is given all or some of them."""
    assignments = list(_assignments(template))
    names = {"messages"}
    while found := {target for target, source in assignments if source in names} - names:
        names |= found
    return names


def _assignments(template: nodes.Template) -> Iterator[tuple[str, str]]:
    for assignment in template.find_all(nodes.Assign):
        target, value = _name(assignment.target), assignment.node
        if isinstance(value, nodes.Call) and _name(value.node) == "namespace":
            for keyword in value.kwargs:
                yield f"{target}.{keyword.key}", _name(_source(keyword.value))
        elif target:
            yield target, _name(_source(value))


def _content_parameters(
    template: nodes.Template, macro: nodes.Macro, messages: set[str]
) -> Iterator[str]:
    names = [argument.name for argument in macro.args]
    for call in template.find_all(nodes.Call):
        if _name(call.node) == macro.name:
            passed = dict(zip(names, call.args, strict=False))
            passed.update((keyword.key, keyword.value) for keyword in call.kwargs)
            yield from (name for name, value in passed.items() if _is_content(value, messages))


def _is_content(node: nodes.Node, messages: set[str]) -> bool:
    match _source(node):
        case nodes.Getattr(node=owner, attr="content"):
            return _name(owner) in messages
        case nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return _name(owner) in messages
    return False


def _source(node: nodes.Node) -> nodes.Node:
    """What is left of an expression without its filters, tests and slices."""
    match node:
        case nodes.Filter(node=inner) | nodes.Test(node=inner) if inner is not None:
            return _source(inner)
        case nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _source(inner)
    return node


def _name(node: nodes.Node) -> str:
    """The dotted name of a variable. Empty for any other expression."""
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.NSRef(name=name, attr=attr):
            return f"{name}.{attr}"
        case nodes.Getattr(node=owner, attr=attr) if base := _name(owner):
            return f"{base}.{attr}"
    return ""
