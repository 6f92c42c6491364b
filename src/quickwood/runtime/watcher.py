"""Tells scikit-learn's callbacks about the tasks of a fit, always from the thread that fits."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any


@dataclasses.dataclass
class Watcher:
    """One task of a fit. Without a `context` there are no callbacks, and it does nothing."""

    context: Any = None  # A `sklearn.callback.CallbackContext`.
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For every hook.
    metadata: Mapping[str, Any] | None = None  # For those at a task's end.
    finish: Callable[[Any], Any] = lambda model: model  # Makes a task's model a `FittedModel`.
    is_stopped: bool = False  # A callback has asked for no more subtasks.

    def __bool__(self) -> bool:
        return self.context is not None

    def finishing(self, finish: Callable[[Any], Any]) -> "Watcher":
        """The same task, for code whose models must first go through `finish`."""
        return dataclasses.replace(self, finish=lambda model: self.finish(finish(model)))

    def begin(self, name: str, n_subtasks: int | None = 0) -> "Watcher":
        """A new subtask, with at most so many of its own; None if that is not known."""
        if self.context is None:
            return Watcher()
        context = self.context.subcontext(task_name=name, max_subtasks=n_subtasks)
        context.call_on_fit_task_begin(**self.arguments)
        return Watcher(context, self.arguments, self.metadata, self.finish)

    def end(self, subtask: "Watcher", model: Callable[[], Any] | None = None) -> None:
        """`model` gives the model as it is now, whenever a callback first uses it, if ever."""
        if subtask.context is not None:
            attributes = model and {"_deferred_model": lambda: self.finish(model())}
            self.is_stopped |= subtask.context.call_on_fit_task_end(
                **self.arguments, metadata=self.metadata, reconstruction_attributes=attributes
            )

    @contextlib.contextmanager
    def stage(self, name: str, n_subtasks: int | None) -> Iterator["Watcher"]:
        """A subtask that only groups others. A stop within it leaves the later stages to run."""
        subtask = self.begin(name, n_subtasks)
        yield subtask
        self.end(subtask)
