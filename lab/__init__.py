"""Replay pages, animations and the live browser lab. The pipeline supplies the tasks and the policies."""
