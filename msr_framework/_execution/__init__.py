"""The one executor behind `Engine` and `MultiStageRuntime`.

A request becomes a `Job` with a `Task` at each stage of its route. A `Scheduler` owns a stage's slots and
steps its tasks; a `Lane` gives its schedulers turns on one thread.

Only a seat's own lane changes its phase. Any other thread records a fact (a chunk, a cancel, room in a sink)
and notifies the lane through its inbox, and the lane then reviews the seat. So the step loop takes no lock,
and a cancel is safe even from a signal handler that interrupts that loop.
"""
