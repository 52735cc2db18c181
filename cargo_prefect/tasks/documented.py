"""The type under which editors see our tasks, so that they show each task's own docstring."""

from typing import TYPE_CHECKING, Any, Literal, overload

from prefect import State, Task


class DocumentedTask[**P, R](Task[P, R]):
    """A Prefect task that takes the same calls as any other.

    For a task that is not made by a decorator, Pyright shows the docstring of `Task.__call__`. If `__call__`
    has none, it shows that of the function that `P` came from. So these overloads must have no docstring.
    """

    if TYPE_CHECKING:

        @overload  # type: ignore[override]
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload
        def __call__(self, *args: Any, return_state: Literal[True], **kwargs: Any) -> State[R]: ...
        @overload
        def __call__(self, *args: Any, return_state: Literal[False], **kwargs: Any) -> R: ...
        @overload
        def __call__(self, *args: Any, wait_for: Any, **kwargs: Any) -> R: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
