"""Giving a `WorkerPool` many tasks."""

from onecopy.system import threads


def results_of(pool, tasks, ahead):
    """Yield the results of tasks in order, while up to `ahead` are under way."""
    running = (pool.submit(task, number % pool.num_workers) for number, task in enumerate(tasks))
    yield from map(pool.result, threads.ahead(running, lambda: ahead - 1))
