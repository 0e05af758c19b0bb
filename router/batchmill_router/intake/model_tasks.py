"""Whether each model writes text, or embeds and ranks it. Its files tell, with no replica up."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Literal

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_router.intake.background import Background

Task = Literal["generate", "pooling"]  # vLLM's names

PATIENCE_SECONDS = 5  # for the files to be fetched, which is done once


async def tasks_of(background: Background, models: Mapping[str, ModelConfig]) -> dict[str, Task]:
    """Those that are known by now."""
    found: dict[str, Task] | None = await background.shared(
        "", tasks_of, partial(asyncio.to_thread, _read, models), PATIENCE_SECONDS
    )
    return found or {}


def _read(models: Mapping[str, ModelConfig]) -> dict[str, Task]:
    from batchmill_workers.profile import is_for_pooling, locate_for  # slow to import

    found: dict[str, Task] = {}
    for name, model in models.items():
        with suppress(ServiceError):
            runner = model.engine.get("runner", "auto")
            if runner == "auto":
                folder = locate_for(model)
                runner = "pooling" if is_for_pooling(folder) else "generate"
            found[name] = runner
    return found
