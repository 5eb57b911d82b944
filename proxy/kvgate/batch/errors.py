"""The ways in which a whole job can end early. Each message names the cause."""


class Unusable(Exception):
    """A flag or a file cannot be used, so nothing was sent."""


class Stopped(Exception):
    """The job cannot go on for now. The same command resumes it."""
