from msgspec.structs import replace


def change_info(engine, **fields):
    """A real engine's info is fixed, so the planner reads it only once."""
    engine.info = engine.responder._planner.info = replace(engine.info, **fields)
