"""Runs the concurrent tasks of one call.

This module must not be compiled: mypyc loses the pending exception at an `await` in `finally`.
"""

import asyncio


async def wait_for_first(tasks: list[asyncio.Task[None]]) -> None:
    """When one task ends, cancel the others and wait for them. Raise that task's error."""
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
