"""The one executor behind `Engine` and `MultiStageRuntime`.

A request becomes a `Job` with a `Run` at each stage of its route, and a run may call for more. A `Scheduler`
owns a stage's slots and steps its runs; a `Lane` gives its schedulers turns on one thread.

Only a run's own lane changes its phase. Any other thread records a fact (a chunk, a cancel, room in a sink)
and notifies the lane through its inbox, and the lane then reviews the run. So the step loop takes no lock,
and a cancel is safe even from a signal handler that interrupts that loop.
"""
