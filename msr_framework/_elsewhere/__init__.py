"""A lane that runs in another process, another environment or on another machine.

The *near* side has the request. There the lane keeps its stages' queues and slots, so routes, conditions,
limits and guesses work as for any lane. A run that gets a slot goes on at a *far* side, where an executor
with that one lane steps it. Chunks, room for more, calls and the run's end cross as messages.
"""
