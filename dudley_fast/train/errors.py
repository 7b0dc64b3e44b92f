"""The failures that the command line reports in one line."""


class RunError(Exception):
    """Something that the user can put right: bad data, a missing run, a diverged one."""
