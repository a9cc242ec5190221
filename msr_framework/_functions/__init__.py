"""`@msr.stage`: a function's signature as a runner's declarations, and an `IStage` that calls it."""
