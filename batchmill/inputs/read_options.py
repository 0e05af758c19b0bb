"""Mistakes in the options that say how an input is read, found before any of it is."""

from collections.abc import Mapping

from batchmill.inputs.option_names import Interface
from batchmill.protocol import InvalidInput, ReadOptions

_NOT_FOR_PROGRAMS = {
    "prompt": "the program asks, with `llm.chat(text)`",
    "system": "give it to `llm.chat` as `system=`",
    "embed": "the program asks, with `llm.embed(text)`",
    "schema": "give it to `llm.chat` as `schema=`",
    "choices": "give them to `llm.chat` as `choices=`",
    "confidence": "give `llm.chat` the field `return_confidence=True`",
    "show_schema": "give it to `llm.chat`",
    "shorten": "the program can cut its own texts",
    "strict": "its calls are not known before it runs; try it on a few rows first",
    "key": "to resume after an interrupt, give a `cache`",
    "retry": "the same command runs only the calls that failed or have changed",
    "raw": "the output has what the program returns",
}


def check_program_options(given: Mapping[str, object], interface: Interface) -> None:
    """Refuses the options of a batch of prompts, if they have a value."""
    for name, advice in _NOT_FOR_PROGRAMS.items():
        if given.get(name) is not None:
            raise InvalidInput(f"{interface.option(name)} cannot go with a program: {advice}")


def check_options(options: ReadOptions, interface: Interface, for_program: bool) -> None:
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
    if for_program or options.prompt is not None or options.embed is not None:
        return
    for name, value in ({"system": options.system} | columns).items():
        if value is not None:
            raise InvalidInput(f"{option(name)} needs {option('prompt')}")
    if options.documents:
        example = option("prompt", "Summarise: {{ text }}")
        raise InvalidInput(f"{option('documents')} needs a prompt, such as {example}")
