"""A pause or a resume that succeeds on all ranks of a process group, or on none."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from .. import _errors
from ._out_of_memory import OutOfMemory

T = TypeVar("T")
Confirm = Callable[[], None] | None


class _Failure(NamedTuple):
    """An exception in a form that can always be pickled."""

    kind: type[_errors.Error]
    message: str
    attributes: dict[str, Any]

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "_Failure":
        if type(error) is OutOfMemory or type(error).__module__ == _errors.__name__:
            assert isinstance(error, _errors.Error)
            return cls(type(error), f"rank {rank}: {error}", vars(error))
        return cls(_errors.Error, f"rank {rank}: {error!r}", {})

    def as_error(self) -> _errors.Error:
        error = self.kind(self.message)
        vars(error).update(self.attributes)
        return error


class _RefusedError(Exception):
    """Rolls this rank back. It is no `OutOfMemory`, after which the rank would try again alone."""


def on_all_or_none(group: Any, call: Callable[[Confirm], T]) -> T:
    """`call` hands its argument to the arena as `confirm`.

    The ranks vote when each has failed or has only its commit left. If all commit they vote
    again, since an `after_remap` hook can still raise.
    """
    if group is None:
        return call(None)
    is_out_of_votes = False
    failure: _Failure | None = None

    def confirm() -> None:
        nonlocal is_out_of_votes, failure
        is_out_of_votes = True  # Also if the vote itself fails.
        failure = _first_failure(group, None)
        if failure:
            raise _RefusedError
        is_out_of_votes = False

    try:
        result = call(confirm)
    except BaseException as error:
        if not is_out_of_votes:
            failure = _first_failure(group, error)
        if failure is None or not isinstance(error, Exception):
            raise
        raise failure.as_error() from (None if isinstance(error, _RefusedError) else error)
    if failure := _first_failure(group, None):
        raise failure.as_error()
    return result


def _first_failure(group: Any, error: BaseException | None) -> _Failure | None:
    own = None if error is None else _Failure.of(error, torch.distributed.get_rank())
    votes: list[_Failure | None] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(votes, own, group=group)
    return next(filter(None, votes), None)
