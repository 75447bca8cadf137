import anyio


def together(run, clock, *jobs):
    """Run (start time, async function) pairs. Returns when each ended and how."""
    ends = [None] * len(jobs)

    async def one(index, start, job):
        await clock.asleep(start)
        try:
            value = await job()
        except Exception as error:
            value = error
        ends[index] = round(clock.monotonic(), 3), value

    async def main():
        async with anyio.create_task_group() as tasks:
            for index, (start, job) in enumerate(jobs):
                tasks.start_soon(one, index, start + index * 1e-5, job)

    run(main)
    return ends


def times(ends):
    return [at for at, _ in ends]
