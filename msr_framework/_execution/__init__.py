"""The one executor behind both doors.

A request becomes a `Job` with a `Seat` at each stage of its route. A `Station` owns a stage's slots and steps
its seats; a `Lane` gives its stations turns on one thread.

Only a seat's own lane changes its phase. Any other thread records a fact (a chunk, a cancel, room in a sink)
and pokes the seat through the lane's inbox, and the lane then reviews it. So the step loop takes no lock, and
a cancel is safe even from a signal handler that interrupts that loop.
"""
