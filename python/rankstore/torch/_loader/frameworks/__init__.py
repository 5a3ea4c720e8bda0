"""What the loader does for the framework that runs it. None of them is imported here.

They offer a loader no way to learn who calls it, so it looks for them on the stack.
"""
