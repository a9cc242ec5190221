"""One request at one stage: the handle that a stage holds, and the state and queues behind it.

Each piece of state has one owner, which its class names. All others read it, or call the owner's methods.
"""
