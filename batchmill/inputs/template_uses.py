"""The columns and the images that a template uses, as its syntax tree shows them."""

from collections.abc import Iterator

from jinja2 import nodes

WHOLE_ROW = "row"
IMAGE = "image"


def picked(node: nodes.Node) -> str | None:
    """The column in `row.name` or `row["name"]`."""
    if not isinstance(node, nodes.Getattr | nodes.Getitem):
        return None
    if not (isinstance(node.node, nodes.Name) and node.node.name == WHOLE_ROW):
        return None
    if isinstance(node, nodes.Getattr):
        return node.attr
    return str(node.arg.value) if isinstance(node.arg, nodes.Const) else None


def takes_whole_row(tree: nodes.Template) -> bool:
    """Whether `row` stands anywhere without a column after it."""
    rows = sum(node.name == WHOLE_ROW for node in tree.find_all(nodes.Name))
    return rows > sum(picked(node) is not None for node in tree.find_all(nodes.Expr))


def needed_by(tree: nodes.Template, variables: set[str]) -> Iterator[str]:
    """The columns that a template names, but for those that it can do without."""

    def column(node: nodes.Node | None) -> str | None:
        if isinstance(node, nodes.Name):
            return node.name if node.name in variables - {WHOLE_ROW} else None
        return picked(node) if node and WHOLE_ROW in variables else None

    guards = ("default", "d", "defined", "undefined")
    optional = {
        column(node.node)
        for node in tree.find_all((nodes.Filter, nodes.Test))
        if isinstance(node, nodes.Filter | nodes.Test) and node.name in guards
    }
    methods = {id(call.node) for call in tree.find_all(nodes.Call)}
    for node in tree.find_all(nodes.Expr):
        if id(node) not in methods and (name := column(node)) and name not in optional:
            yield name


def bind_images(tree: nodes.Template) -> bool:
    """Give each call of `image()` its function, and say whether there is one.

    The name stays free for a column, as in `{{ image(image) }}`, and for a template's own macro.
    """
    if any(macro.name == IMAGE for macro in tree.find_all(nodes.Macro)):
        return False
    calls = [
        call
        for call in tree.find_all(nodes.Call)
        if isinstance(call.node, nodes.Name) and call.node.name == IMAGE
    ]
    printed = set(map(id, _printed_in(tree)))
    for call in calls:
        if id(call) not in printed:  # anything else would make text of it, and lose the image
            raise ValueError(
                "image() must stand by itself in {{ }}, outside any macro, `set` or filter"
            )
        if len(call.args) != 1 or {each.key for each in call.kwargs} - {"detail"}:
            raise ValueError("image() takes one image, as in image(path, detail='low')")
        call.node = nodes.EnvironmentAttribute(IMAGE, environment=tree.environment)
    return bool(calls)


def _printed_in(node: nodes.Node) -> Iterator[nodes.Node]:
    """The nodes whose values go straight to a template's output."""
    passing = (nodes.Template, nodes.For, nodes.If, nodes.With, nodes.Output, nodes.CondExpr)
    if not isinstance(node, passing) or getattr(node, "recursive", False):
        yield node
        return
    for child in node.iter_child_nodes(only=("body", "elif_", "else_", "nodes", "expr1", "expr2")):
        yield from _printed_in(child)
