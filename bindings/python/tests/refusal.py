"""A callback that fails, with an exception that nothing else raises."""


class Refused(Exception):
    pass


def refuse():
    raise Refused
