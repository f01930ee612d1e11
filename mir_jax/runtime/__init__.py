"""The process that a command runs in: devices, processes, memory, caches and progress."""
