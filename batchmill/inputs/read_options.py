"""Mistakes in the options that say how an input is read, found before any of it is."""

from batchmill.inputs.option_names import Interface
from batchmill.protocol import InvalidInput, ReadOptions


def check_options(options: ReadOptions, interface: Interface) -> None:
    option = interface.option
    texts = {"prompt": options.prompt, "system": options.system, "embed": options.embed}
    columns = {"id_column": options.id_column, "shorten": options.shorten}
    for name, value in (texts | columns | {"encoding": options.encoding}).items():
        if not isinstance(value, str | None):
            wanted = "a template, such as 'Summarise: {{ text }}'" if name in texts else "a name"
            raise InvalidInput(f"{option(name)} must be {wanted}, and not a {type(value).__name__}")
    if (limit := options.limit) is not None and not (type(limit) is int and limit > 0):
        raise InvalidInput(f"{option('limit')} must be a whole number above 0")
    try:
        b"a".decode(options.encoding or "utf-8", "ignore")
    except LookupError:
        raise InvalidInput(f"there is no text encoding called {options.encoding!r}") from None
    if options.embed is not None and (options.prompt, options.system) != (None, None):
        raise InvalidInput(
            f"{option('embed')} cannot go with {option('prompt')} or {option('system')}"
        )
    for name, value in ({"system": options.system} | columns).items():
        if value is not None and options.prompt is None and options.embed is None:
            raise InvalidInput(f"{option(name)} needs {option('prompt')}")
