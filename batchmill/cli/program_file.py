"""Finding the program that `--program` names, in a file or in a module."""

import importlib
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType

from batchmill.programs import Program, check_program
from batchmill.protocol import InvalidInput, nearest

_IMPORTERS = (__file__, importlib.__file__, "<frozen importlib")


def source_of(named: str) -> tuple[str, str]:
    """The file or the module, and the name of the program if that is given."""
    source, colon, name = named.rpartition(":")
    return (source, name) if colon and not Path(named).is_file() else (named, "")


def load_program(named: str) -> Program:
    """`named` is FILE.py or package.module, and then :NAME unless it has only one program."""
    source, name = source_of(named)
    module = _imported(source)
    found: object = module if name else _only_program(module, source)
    for part in name.split(".") if name else ():
        if not hasattr(found, part):
            advice = nearest(part, {each for each in dir(found) if not each.startswith("_")})
            raise InvalidInput(f"{source} has no `{name}`{advice}")
        found = getattr(found, part)
    check_program(found)
    return found  # type: ignore[return-value]


def _imported(source: str) -> ModuleType:
    path = Path(source)
    is_module = all(map(str.isidentifier, source.split("."))) and path.suffix != ".py"
    if not (is_module or path.is_file()):
        raise InvalidInput(f"there is no file {source}; name a program as in solve.py:solve")
    # As `python -m` and `python FILE` have it, so that it finds the modules beside it.
    sys.path.insert(0, str(Path.cwd() if is_module else path.resolve().parent))
    try:
        return importlib.import_module(source) if is_module else _run_as_module(path.resolve())
    except (Exception, SystemExit) as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name
        if is_module and f"{source}.".startswith(f"{absent}."):
            raise InvalidInput(
                f"there is no module {source}; name a file with its .py, as in solve.py:solve"
            ) from None
        raise InvalidInput(f"cannot import {source}:\n{_traceback_of(error)}") from None


def _run_as_module(path: Path) -> ModuleType:
    """From its text, since Python's cached bytecode misses an edit within the same second."""
    name, known = path.stem, sys.modules.get(path.stem)
    if (
        not name.isidentifier()
        or name == "__main__"
        or (known and getattr(known, "__file__", None) != str(path))
    ):
        name = "batchmill_program"  # a file called `select.py` must not replace that module
    module = sys.modules[name] = ModuleType(name)  # where dataclasses and pydantic look for it
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _only_program(module: ModuleType, source: str) -> object:
    """Async helpers often take an `llm` too, so a program is known by its `row` as well."""
    own = {
        name: [*inspect.signature(each).parameters]
        for name, each in vars(module).items()
        if inspect.iscoroutinefunction(each) and each.__module__ == module.__name__
    }
    public = {name: its for name, its in own.items() if len(its) > 1 and name[0] != "_"}
    fitting = [name for name, its in public.items() if its[:2] == ["row", "llm"]] or [*public]
    if not fitting:
        raise InvalidInput(f"{source} has no program, such as `async def solve(row, llm)`")
    if len(fitting) > 1:
        raise InvalidInput(
            f"the program could be any of {', '.join(fitting)}; name one, as in "
            f"{source}:{fitting[-1]}"
        )
    return getattr(module, fitting[0])


def _traceback_of(error: BaseException) -> str:
    whole = traceback.TracebackException.from_exception(error)
    whole.stack[:] = [frame for frame in whole.stack if not frame.filename.startswith(_IMPORTERS)]
    text = "".join(whole.format()).rstrip()
    if "attempted relative import" in str(error):
        return f"{text}\nName it as a module of its package, as in package.module:solve"
    if isinstance(error, SystemExit):
        return f'{text}\nPut what it does as a script under `if __name__ == "__main__":`'
    return text
