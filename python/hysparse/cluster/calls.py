"""Calling a worker that answers with a stream."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

ATTEMPTS = 3


class WorkerLostError(Exception):
    """Another attempt may succeed."""


class NoWorkerError(Exception):
    """None took the call in time."""


async def call(method: DeploymentHandle[Any], patience: float, *arguments: Any) -> AsyncGenerator[Any, None]:
    """Yields what the worker does, of which the first must come within `patience` seconds.

    An exception that the worker yields is raised. Closing the generator cancels the call.
    """
    response: Any = method.options(stream=True).remote(*arguments)
    try:
        item = await asyncio.wait_for(anext(response), patience)
        while not isinstance(item, Exception):
            yield item
            item = await anext(response)
    except StopAsyncIteration:
        return
    except asyncio.TimeoutError:
        raise NoWorkerError from None
    except (RayError, RayServeException) as error:
        raise WorkerLostError from error
    finally:
        response.cancel()
    raise item
