"""One run of a stage for a request: the handle that the stage holds, and the state and queues behind it."""
