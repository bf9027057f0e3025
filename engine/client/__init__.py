"""The queues to the devices, the thread that sends them, the log, and recovery."""
